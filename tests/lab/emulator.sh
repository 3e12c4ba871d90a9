#!/bin/bash
# Usage: emulator.sh OUT
# Unpacks the lab's QEMU with the libraries that it needs, mends one fault in it, and writes OUT/qemu to start it.
# It comes from the backports, because versions before 10.2 can lose an interrupt that arrives as a nested guest exits.

# shellcheck source=images/lib.sh
source "$(dirname -- "$0")/../../images/lib.sh"

# When KVM injects an interrupt, helper_vmrun delivers it and also leaves its number in the CPU's exception_index. If a
# device wakes the CPU's thread just then, it is delivered again, with interrupts masked. In a nested guest that was in user
# mode, the second handler runs before the first has switched to the kernel's GS, and the kernel dies of a double fault.
# This overwrites that one store with no-ops. Of the stores before the call, only it has a negative offset.
deliver_interrupts_once() {
    local stores address bytes
    stores=$(objdump --disassemble=helper_vmrun --insn-width=16 "$1" | grep -B12 'call .*<do_interrupt_x86_hardirq' |
        grep -E 'mov +%(e..|r[0-9]+d),-0x[0-9a-f]{4}\(%r') || true
    [[ -n $stores && $stores != *$'\n'* ]] ||
        die "this QEMU injects interrupts in a way that $0 does not know" "see whether helper_vmrun still needs mending"
    IFS=$':\t' read -r address bytes _ <<<"$stores"
    read -ra bytes <<<"$bytes"
    # In a position-independent program, an instruction's address is its place in the file.
    [[ $(od -An -tx1 -j $((16#${address// /})) -N "${#bytes[@]}" "$1") == " ${bytes[*]}" ]] || die "cannot find the store in $1"
    printf '\x90%.0s' "${bytes[@]}" | dd of="$1" bs=1 seek=$((16#${address// /})) conv=notrunc status=none
}

begin_isolated "$@"
need objdump:binutils
open_archive
backports=$(sed -n "1s/ $SUITE main$/ $SUITE-backports main/p" "$work/sources.list")
echo "$backports" >>"$work/sources.list"
step "unpacking QEMU from Debian $SUITE-backports for the lab"
quietly "unpack QEMU" mmdebstrap --mode=root --variant=extract --format=directory --architectures="$DEBIAN_ARCH" \
    --aptopt="$work/host.conf" --aptopt="APT::Default-Release \"$SUITE-backports\"" --include=qemu-system-x86 \
    "$SUITE" "$work/root" "$work/sources.list"
deliver_interrupts_once "$work/root/usr/bin/qemu-system-x86_64"
mv "$work/root/usr" "$out"
cat >"$out/qemu" <<'SCRIPT'
#!/bin/sh
usr=$(dirname -- "$0")/usr
libraries=$usr/lib/x86_64-linux-gnu
QEMU_MODULE_DIR=$libraries/qemu exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" \
    "$usr/bin/qemu-system-x86_64" -L "$usr/share/qemu" -L "$usr/share/seabios" "$@"
SCRIPT
chmod 755 "$out/qemu"
