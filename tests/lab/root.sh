#!/bin/bash
# Usage: root.sh OUT
# Builds the lab's host: the directory OUT/root, and OUT/vmlinux, whose modules are in that root.

# shellcheck source=images/lib.sh
source "$(dirname -- "$0")/../../images/lib.sh"

readonly PACKAGES=(
    busybox-static ca-certificates cpio curl dbus debian-archive-keyring docker-registry e2fsprogs erofs-utils git
    iproute2 kmod mmdebstrap musl netbase nftables npm openssl procps python3 python3-h2 python3-pytest
    python3-websockets skopeo strace systemd tini tmux umoci util-linux xz-utils zstd
)

begin_isolated "$@"
open_archive
fetch_kernel
step "installing Debian $SUITE for the lab"
bootstrap "$work/root" "${PACKAGES[@]}"
mkdir -p "$work/root/usr/lib/modules"
mv "$work/kernel/lib/modules/$release" "$work/root/usr/lib/modules"
mv "$work/root" "$work/vmlinux" "$out"
