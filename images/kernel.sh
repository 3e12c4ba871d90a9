#!/bin/bash
# Usage: kernel.sh OUT
# Unpacks Debian's cloud kernel into OUT:
#   vmlinux         the uncompressed ELF
#   release         its release string
#   initramfs.cpio  /dev/console and /modules/NN-name.ko in load order; the daemon appends /init
#   modules.erofs   the contents of /lib/modules/RELEASE

# shellcheck source=images/lib.sh
source "$(dirname -- "$0")/lib.sh"

# What a guest needs before it has a root. Those that the kernel has built in are left out.
readonly BOOT_MODULES=(
    virtio_mmio virtio_blk virtio_net virtio_console vmw_vsock_virtio_transport virtio_rng
    virtio_balloon crc32c_generic ext4 erofs overlay
)

# Modules under arch/ are optional accelerators, and refuse to load on a CPU that lacks their feature.
load_order() {
    modprobe --dirname "$work/kernel" --set-version "$release" --config /dev/null \
        --show-depends --all "${BOOT_MODULES[@]}" |
        awk '$1 == "insmod" { sub(/^insmod /, ""); sub(/ +$/, ""); if (!/\/kernel\/arch\// && !seen[$0]++) print }'
}

begin_isolated "$@"
need cpio:cpio xz:xz-utils mkfs.erofs:erofs-utils
open_archive
fetch_kernel

step "packing the initramfs and the modules"
mkdir -p "$work"/initramfs/{dev,modules}
mknod -m 600 "$work/initramfs/dev/console" c 5 1
load_order >"$work/order" || die "Linux $release lacks a module that guests need"
position=0
while read -r module; do
    printf -v name '%02d-%s' $((position += 1)) "$(basename "$module" .xz)"
    xz --decompress --force --stdout "$module" >"$work/initramfs/modules/$name"
done <"$work/order"
(cd "$work/initramfs" && find dev modules | sort | cpio --quiet --create --format=newc) >"$out/initramfs.cpio"
pack_erofs "$work/kernel/lib/modules/$release" "$out/modules.erofs" "$EPOCHSECONDS"
mv "$work/vmlinux" "$out/vmlinux"
echo "$release" >"$out/release"
