#!/bin/bash
# Usage: root.sh OUT
# Builds the lab's host: the directory OUT/root, and OUT/vmlinux, whose modules are in that root.

# shellcheck source=images/lib.sh
source "$(dirname -- "$0")/../../images/lib.sh"

readonly PACKAGES=(
    busybox-static ca-certificates curl dbus docker-registry e2fsprogs git
    iproute2 kmod musl netbase nftables npm openssl postgresql procps python3 python3-h2
    python3-pytest python3-websockets python3-yaml skopeo strace systemd tini tmux util-linux xfsprogs zstd
)

begin_isolated "$@"
open_archive
fetch_kernel
step "installing Debian $SUITE for the lab"
bootstrap "$work/root" "${PACKAGES[@]}"
mkdir -p "$work/root/usr/lib/modules"
mv "$work/kernel/lib/modules/$release" "$work/root/usr/lib/modules"
mv "$work/root" "$work/vmlinux" "$out"
