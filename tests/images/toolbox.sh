#!/bin/bash
# Usage: toolbox.sh OUT
# Builds OUT/oci, an OCI layout of the image that the tests of real projects run in: Debian with
# PostgreSQL and its cluster, pytest, pip and Podman. /opt/busybox.tar in it is a container's root.

# shellcheck source=images/lib.sh
source "$(dirname -- "$0")/../../images/lib.sh"

readonly PACKAGES=(
    busybox-static ca-certificates crun netavark netbase nftables podman postgresql python3-pip
    python3-psycopg2 python3-pytest
)

# add_blob FILE MEDIA_TYPE: moves the file into the layout, and sets $digest and $descriptor.
add_blob() {
    digest=sha256:$(sha256sum <"$1" | cut -d' ' -f1)
    descriptor=$(printf '{"mediaType": "%s", "digest": "%s", "size": %s}' \
        "application/vnd.oci.image.$2" "$digest" "$(stat --format=%s "$1")")
    mv "$1" "$layout/blobs/${digest/://}"
}

begin_isolated "$@"
open_archive
root=$work/root layout=$work/oci

step "installing Debian $SUITE with PostgreSQL, pytest and Podman"
bootstrap "$root" "${PACKAGES[@]}"

step "configuring the image"
cluster=$(echo "$root"/etc/postgresql/*/main)
[[ -d $cluster ]] || die "installing PostgreSQL made no cluster"
printf '%s\n' 'jit = off' 'ssl = off' 'shared_buffers = 16MB' >"$cluster/conf.d/small.conf"
echo 'host all postgres 127.0.0.1/32 trust' >"$cluster/pg_hba.conf"
# A third of the image, and used only by PostgreSQL's JIT.
rm -rf "$root"/usr/lib/*/lib{LLVM,z3}* "$root"/usr/lib/postgresql/*/lib/{bitcode,llvmjit*} "$root/usr/share/i18n"
printf '%s\n' '[global]' 'break-system-packages = true' 'disable-pip-version-check = true' \
    'root-user-action = ignore' >"$root/etc/pip.conf"
install -D "$root/usr/bin/busybox" "$work/container/bin/busybox"
for name in $(in_root "$root" busybox --list); do
    [[ $name == busybox ]] || ln -s busybox "$work/container/bin/$name"
done
tar -C "$work/container" -cf "$root/opt/busybox.tar" .

# Hashes, so that a .pyc stays valid whatever time its source is given later.
step "compiling Python's modules"
# shellcheck disable=SC2016 # the pattern is expanded inside the image
quietly "compile Python's modules" in_root "$root" \
    sh -c 'python3 -m compileall -qf --invalidation-mode unchecked-hash /usr/lib/python3*'

step "packing the image"
mkdir -p "$layout/blobs/sha256"
quietly "pack the layer" tar -C "$root" --numeric-owner --exclude='./dev/*' -cf "$work/layer" .
add_blob "$work/layer" layer.v1.tar
layer=$descriptor
printf '{"architecture": "%s", "os": "linux", "config": {"Env": ["%s"]}, "rootfs": {"type": "layers", "diff_ids": ["%s"]}}' \
    "$DEBIAN_ARCH" PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$digest" >"$work/config"
add_blob "$work/config" config.v1+json
printf '{"schemaVersion": 2, "mediaType": "%s", "config": %s, "layers": [%s]}' \
    application/vnd.oci.image.manifest.v1+json "$descriptor" "$layer" >"$work/manifest"
add_blob "$work/manifest" manifest.v1+json
printf '{"schemaVersion": 2, "manifests": [%s]}' "$descriptor" >"$layout/index.json"
echo '{"imageLayoutVersion": "1.0.0"}' >"$layout/oci-layout"
mv "$layout" "$out"
