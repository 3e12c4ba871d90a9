# shellcheck shell=bash
# What the scripts and the lab share. They run as the calling user and elevate single commands,
# so that nothing in the checkout ends up owned by root.

set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin

REPO=$(realpath -- "$(dirname -- "${BASH_SOURCE[0]}")/..")
CACHE=$(realpath -m -- "${BLASTWALL_TEST_CACHE:-/var/cache/blastwall-test}")
TARGET=$(realpath -m -- "${CARGO_TARGET_DIR:-$REPO/target}")
# shellcheck disable=SC2034 # read by the scripts
readonly REPO CACHE TARGET BLASTWALL=$TARGET/release/blastwall

say() { printf '==> %s\n' "$*" >&2; }

# die MESSAGE [HINT]
die() {
    printf 'error: %s\n' "$1" >&2
    [[ -z ${2:-} ]] || printf 'hint: %s\n' "$2" >&2
    exit 1
}

# as_root COMMAND...: keeps Blastwall's variables and those that say how to reach a mirror.
as_root() {
    if ((EUID == 0)); then
        "$@"
        return
    fi
    command -v sudo >/dev/null || die "this step needs root, and sudo is not installed" "run the script as root"
    local kept
    kept=$(compgen -e | grep -Ei '^(BLASTWALL_.*|PIP_.*|NPM_CONFIG_.*|NODE_EXTRA_CA_CERTS|(https?|no)_proxy|SSL_CERT_(FILE|DIR)|(CURL|REQUESTS)_CA_BUNDLE)$' |
        paste -sd,) || true
    sudo ${kept:+"--preserve-env=$kept"} -- "$@"
}

# install_packages PACKAGE...: only those that are missing.
install_packages() {
    command -v apt-get >/dev/null || die "this script needs Debian or Ubuntu" "see docs/hosts.md"
    local package missing=()
    for package; do
        [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "installing ${missing[*]}"
    as_root apt-get update -qq </dev/null || say "some apt sources failed; going on with the others"
    as_root env DEBIAN_FRONTEND=noninteractive NEEDRESTART_MODE=l apt-get install -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=300 "${missing[@]}" </dev/null >/dev/null || die "cannot install ${missing[*]}"
}

# install_host_packages [PACKAGE...]: what the daemon needs, and these.
# shellcheck disable=SC2120
install_host_packages() {
    local packages
    mapfile -t packages <"$REPO/images/host-packages.txt"
    install_packages "${packages[@]}" "$@"
}

need_rust() {
    command -v cargo >/dev/null || PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
    command -v cargo >/dev/null ||
        die "cargo is not on the PATH" "install Rust with rustup; if it is your user's, run this script without sudo"
    install_packages gcc libc6-dev
}

run_cargo() { (cd "$REPO" && CARGO_TARGET_DIR=$TARGET cargo "$@"); }

# Always the whole workspace: another selection has other features, and compiles the dependencies again.
# shellcheck disable=SC2120
build_release() {
    need_rust
    run_cargo build --release --workspace --locked "$@"
}

# The release build, but for the two largest crates, whose full optimisation takes longest of all.
build_for_tests() {
    local crate settings=()
    for crate in blastwall blastwall-daemon; do
        settings+=("--config=profile.release.package.$crate."{opt-level=1,incremental=true})
    done
    build_release --bin blastwall "${settings[@]}"
}

# Builds the guest images if the daemon finds none that are current, and exports BLASTWALL_IMAGE_DIR.
build_images() {
    install_host_packages
    BLASTWALL_IMAGE_DIR=$(realpath -m -- "${BLASTWALL_IMAGE_DIR:-$CACHE/images}")
    export BLASTWALL_IMAGE_DIR
    as_root "$BLASTWALL" serve --images-only
}

# cached RECIPE: prints the directory that holds the recipe's output, which root builds if need be.
cached() {
    local name directory
    name=$CACHE/recipes/$(basename -- "$1" .sh)
    directory=$name-$(cat "$1" "$REPO/images/lib.sh" | sha256sum | cut -c1-16)
    # shellcheck disable=SC2016 # for the inner shell
    [[ -d $directory ]] || as_root bash -ec '
        umask 022 && mkdir -p "${1%/*}" && exec 9>"$1.lock" && flock --wait 3600 9
        [[ ! -d $2 ]] || exit 0
        rm -rf --one-file-system "$1.partial" && mkdir -p "$1.partial"/{out,tmp}
        TMPDIR=$1.partial/tmp bash "$0" "$1.partial/out" >&2
        mv "$1.partial/out" "$2"
        rm -rf --one-file-system "$1.partial"' "$1" "$name" "$directory" || return
    echo "$directory"
}

# /dev/kvm alone proves nothing: some hosts offer one that cannot run a stock kernel.
has_kvm() { [[ -c /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo; }
