# shellcheck shell=bash
# What the recipes share. A recipe writes only to its output directory and to $work, prints one
# line for each step on stderr, and shows a tool's output only when that tool fails.

set -euo pipefail
umask 022
export LC_ALL=C.UTF-8 PATH=$PATH:/usr/sbin:/sbin

readonly SUITE=trixie BRIDGE_SUITE=bullseye
readonly DEBIAN_KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg

step() { printf '%s\n' "$*" >&2; }

# die MESSAGE [HINT]
die() {
    printf 'error: %s\n' "$1" >&2
    [[ -z ${2:-} ]] || printf 'hint: %s\n' "$2" >&2
    exit 1
}

# Every name that depends on the architecture. The kernel's image format does too: see unpack_bzimage.
MACHINE=$(uname -m)
case $MACHINE in
x86_64) readonly DEBIAN_ARCH=amd64 KERNEL_PACKAGE=linux-image-cloud-amd64 UNPACK_KERNEL=unpack_bzimage ;;
*) die "there are no guest recipes for $MACHINE" "use an x86-64 host" ;;
esac

# need COMMAND:PACKAGE...
need() {
    local tool
    for tool; do
        command -v "${tool%:*}" >/dev/null || die "${tool%:*} is not installed" "apt-get install ${tool#*:}"
    done
}

hide_credentials() { sed -E 's#://[^/@[:space:]]*@#://#g'; }

# quietly WHAT COMMAND...: on failure, ends the recipe with "cannot WHAT" and the command's last output.
quietly() {
    local what=$1
    shift
    "$@" </dev/null >"$work/log" 2>&1 && return
    tail -n 40 "$work/log" | hide_credentials >&2
    die "cannot $what"
}

# begin OUT: sets $out and $work.
begin() {
    [[ -d $1 && -z $(ls -A -- "$1") ]] || die "$1 is not an empty directory"
    # shellcheck disable=SC2034 # read by the recipes
    out=$(realpath -- "$1")
    work=$(realpath -- "$(mktemp -d -p "${TMPDIR:-/var/tmp}" blastwall-recipe.XXXXXX)")
    trap 'rm -rf --one-file-system -- "$work"' EXIT
    trap 'exit 130' INT TERM
    # apt downloads as an unprivileged user where that user can reach the directory.
    chmod 755 "$work"
}

# begin_isolated OUT: like begin, after starting the recipe again as PID 1 of new mount and PID
# namespaces. However it then ends, the kernel removes its mounts and its processes.
begin_isolated() {
    (($# == 1)) || die "usage: $0 OUT"
    ((EUID == 0)) || die "building an image needs root"
    if [[ $$ != 1 || -z ${RECIPE_ISOLATED:-} ]]; then
        unshare --mount --pid --fork true ||
            die "cannot create namespaces" "in a container, building an image needs CAP_SYS_ADMIN"
        RECIPE_ISOLATED=1 exec unshare --mount --pid --kill-child --mount-proc bash "$0" "$1"
    fi
    begin "$1"
}

# host_mirror LABEL POCKET: where this host gets the Debian archive with that label, if anywhere.
# shellcheck disable=SC2016 # $(FIELD) is apt's syntax
host_mirror() {
    local uri codename
    uri=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Label: $1" | sed -n 1p)
    if [[ -z $uri ]] && grep -qx ID=debian /etc/os-release; then
        # Labels are unknown until the first `apt-get update`. Third parties reuse the bare
        # codename, but not the names of these pockets.
        codename=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
        uri=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $codename-$2" | sed -n 1p)
    fi
    # Debian's cloud images name a file that lists the mirrors.
    [[ $uri != mirror+file:* ]] || uri=$(uri=${uri#*:} && awk '/^[a-z]/ { print $1; exit }' "${uri%/}")
    printf '%s' "${uri%/}"
}

# default_mirror SUITE: mmdebstrap's own choice for `stable` or `stable-security`. It has no option
# that prints this, so a hook ends it as soon as it has written its sources.
default_mirror() {
    local probe=$work/default-mirror uri
    # shellcheck disable=SC2016 # expanded by the hook's shell
    [[ -d $probe ]] || mmdebstrap --mode=root --variant=custom \
        --setup-hook='cp "$1/etc/apt/sources.list" "$1.list"; false' stable "$probe" >"$work/log" 2>&1 || true
    uri=$(awk -v suite="$1" '$(NF - 1) == suite { print $(NF - 2); exit }' "$probe.list") || true
    [[ -n $uri ]] || die "cannot find a Debian mirror" "set BLASTWALL_DEBIAN_MIRROR and BLASTWALL_DEBIAN_SECURITY_MIRROR"
    printf '%s' "$uri"
}

# sources KEYRING MIRROR SECURITY_MIRROR
sources() {
    printf 'deb [signed-by=%s] %s %s main\n' \
        "$1" "$2" "$SUITE" "$1" "$2" "$SUITE-updates" "$1" "$3" "$SUITE-security"
}

# The part of the host's apt configuration that says how to reach a mirror: proxies, CAs, logins.
host_apt_options() {
    local netrc netrcparts
    apt-config dump --no-empty Acquire::http Acquire::https Acquire::ForceIPv4 Acquire::ForceIPv6 \
        Acquire::Check-Valid-Until Acquire::Check-Date
    eval "$(apt-config shell netrc Dir::Etc::netrc/f netrcparts Dir::Etc::netrcparts/d)"
    printf '%s "%s";\n' Dir::Etc::netrc "$netrc" Dir::Etc::netrcparts "$netrcparts" Acquire::Retries 3
}

# An apt command that sees only $work/sources.list, and leaves the host's own lists and hooks alone.
private_apt() { APT_CONFIG=$work/apt/config "$@"; }

update_lists() { private_apt apt-get update --error-on=any; }

# unpack_package NAME DIR
unpack_package() {
    local downloads
    downloads=$(mktemp -d -p "$work")
    quietly "download $1" private_apt env -C "$downloads" apt-get download "$1"
    quietly "unpack $1" dpkg-deb --extract "$downloads"/*.deb "$2"
}

# Chooses $mirror and $security_mirror, writes $work/sources.list and fetches verified package lists.
open_archive() {
    need apt-get:apt mmdebstrap:mmdebstrap
    [[ -f $DEBIAN_KEYRING ]] || die "Debian's signing keys are not installed" "apt-get install debian-archive-keyring"
    mirror=${BLASTWALL_DEBIAN_MIRROR:-$(host_mirror Debian updates)}
    [[ -n $mirror ]] || mirror=$(default_mirror stable)
    security_mirror=${BLASTWALL_DEBIAN_SECURITY_MIRROR:-$(host_mirror Debian-Security security)}
    [[ -n $security_mirror ]] || security_mirror=$(default_mirror stable-security)
    [[ "$mirror $security_mirror" =~ ^[a-z+]+:/[^[:space:]]+\ [a-z+]+:/[^[:space:]]+$ ]] ||
        die "a Debian mirror must be one URL, such as https://mirror.example.com/debian" \
            "check BLASTWALL_DEBIAN_MIRROR and BLASTWALL_DEBIAN_SECURITY_MIRROR"
    step "reading Debian's package lists from $(hide_credentials <<<"$mirror")"

    mkdir -p "$work"/apt/{etc/apt/{apt.conf.d,preferences.d},var/{lib/apt/lists/partial,cache/apt/archives/partial}}
    touch "$work/apt/status"
    install -m 600 /dev/null "$work/host.conf"
    install -m 600 /dev/null "$work/sources.list"
    host_apt_options >"$work/host.conf"
    ln "$work/host.conf" "$work/apt/etc/apt/apt.conf.d/host"
    printf '%s "%s";\n' Dir "$work/apt" Dir::State::Status "$work/apt/status" \
        Dir::Etc::SourceList "$work/sources.list" Acquire::Languages none \
        APT::Architecture "$DEBIAN_ARCH" APT::Architectures "$DEBIAN_ARCH" >"$work/apt/config"

    sources "$DEBIAN_KEYRING" "$mirror" "$security_mirror" >"$work/sources.list"
    update_lists >"$work/log" 2>&1 && return
    if ! grep -q NO_PUBKEY "$work/log"; then
        hide_credentials <"$work/log" >&2
        die "cannot read Debian's package lists" \
            "check apt's proxy settings, or set BLASTWALL_DEBIAN_MIRROR and BLASTWALL_DEBIAN_SECURITY_MIRROR"
    fi
    # Ubuntu 22.04's copy of the keyring is too old to verify the suite. It does verify an older
    # one, whose keyring package has since gained a key that signs ours.
    step "fetching newer signing keys from Debian $BRIDGE_SUITE"
    echo "deb [signed-by=$DEBIAN_KEYRING] $mirror $BRIDGE_SUITE main" >"$work/sources.list"
    quietly "verify the mirror with this host's keys: install a newer debian-archive-keyring" update_lists
    unpack_package debian-archive-keyring "$work/keys"
    sources "$work/keys$DEBIAN_KEYRING" "$mirror" "$security_mirror" >"$work/sources.list"
    quietly "verify Debian's package lists" update_lists
}

# bootstrap ROOT PACKAGE...: a minimal Debian, without the build's apt settings or the host's identity.
bootstrap() {
    local root=$1 IFS=,
    shift
    # The hook saves a second download of the lists; apt still checks that they are current.
    # shellcheck disable=SC2016 # expanded by the hook's shell
    quietly "install Debian $SUITE" env LISTS="$work/apt/var/lib/apt/lists" \
        mmdebstrap --mode=root --variant=minbase --format=directory --architectures="$DEBIAN_ARCH" \
        --aptopt="$work/host.conf" --dpkgopt=force-unsafe-io --include="$*" \
        --setup-hook='cp -p "$LISTS"/*_dists_* "$1/var/lib/apt/lists"' \
        "$SUITE" "$root" "$work/sources.list"
    rm -f "$root"/etc/{apt/apt.conf.d,dpkg/dpkg.cfg.d}/99mmdebstrap "$root"/etc/{resolv.conf,hostname} \
        "$root"/etc/apt/{sources.list,sources.list.d/*}
    find "$root"/var/{log,cache/apt,lib/apt/lists} -type f -delete
    # Copyright files stay: the licences ask for that.
    find "$root"/usr/share/{doc,man,info,locale} -type f ! -name copyright -delete
    find "$root"/usr/share/{doc,man,info,locale} -mindepth 1 \( -type l -lname '*.gz' -o -type d -empty \) -delete
    # Packages such as Java's link their pages there, and fail to install without them.
    install -d "$root"/usr/share/man/man{1..8}
    touch "$root/etc/resolv.conf"
    echo localhost >"$root/etc/hostname"
    printf '127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n' >"$root/etc/hosts"
}

# in_root ROOT COMMAND...: with none of the host's environment.
in_root() { env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C.UTF-8 chroot "$@"; }

# unpack_bzimage IMAGE ELF. The offsets are the x86 boot protocol's: setup_sects, payload_offset
# and payload_length. The payload's last four bytes are its unpacked size, not compressed data.
unpack_bzimage() {
    local sectors offset length
    sectors=$(od -An -tu1 -j $((0x1f1)) -N1 "$1")
    read -r offset length < <(od -An -tu4 -j $((0x248)) -N8 "$1")
    dd if="$1" iflag=skip_bytes,count_bytes bs=1M status=none \
        skip=$(((sectors + 1) * 512 + offset)) count=$((length - 4)) | zstd --decompress --stdout >"$2"
}

# fetch_kernel: unpacks the current kernel to $work/vmlinux and $work/kernel/lib/modules/$release.
fetch_kernel() {
    need zstd:zstd depmod:kmod
    local package
    package=$(private_apt apt-cache depends "$KERNEL_PACKAGE" | awk '/Depends: linux-image-/ { print $2 }')
    [[ -n $package ]] || die "the mirror has no $KERNEL_PACKAGE"
    release=${package#linux-image-}
    step "downloading Linux $release"
    unpack_package "$package" "$work/kernel"
    ln -s usr/lib "$work/kernel/lib"
    quietly "unpack the kernel" "$UNPACK_KERNEL" "$work/kernel/boot/vmlinuz-$release" "$work/vmlinux"
    quietly "index the kernel's modules" depmod --basedir "$work/kernel" "$release"
}

# pack_erofs DIR IMAGE TIME. Some versions of mkfs.erofs drop modification times, so every file gets
# TIME and the result is the same with all of them.
pack_erofs() { quietly "pack ${2##*/}" env -u SOURCE_DATE_EPOCH mkfs.erofs -T "$3" "$2" "$1"; }
