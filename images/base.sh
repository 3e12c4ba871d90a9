#!/bin/bash
# Usage: base.sh OUT
# Builds OUT/root.erofs, the root of the `base` template: plain Debian with nothing of Blastwall's,
# and nothing of the build host's but the address of its mirror.
# Another recipe may source this one, after setting MORE_PACKAGES and defining `customise ROOT`.

# shellcheck source=images/lib.sh
source "$(dirname -- "$0")/lib.sh"

readonly PACKAGES=(
    bash ca-certificates curl git iproute2 kmod less ncurses-base netbase procps
    python-is-python3 python3 python3-pip python3-venv sudo vim-tiny "${MORE_PACKAGES[@]}"
)

# guest_mirror URI SUITE: a guest can use the build's mirror unless it is local or needs a login.
guest_mirror() {
    if [[ $1 =~ ^https?://[^@]*$ ]]; then printf '%s' "$1"; else default_mirror "$2"; fi
}

begin_isolated "$@"
need mkfs.erofs:erofs-utils
open_archive
root=$work/root

step "installing Debian $SUITE with Python, git and curl"
bootstrap "$root" "${PACKAGES[@]}"

step "configuring the image"
mirror=$(guest_mirror "$mirror" stable)
security_mirror=$(guest_mirror "$security_mirror" stable-security)
sources "$DEBIAN_KEYRING" "$mirror" "$security_mirror" >"$root/etc/apt/sources.list"
quietly "add the user" in_root "$root" useradd --uid 1000 --user-group --create-home --shell /bin/bash user
quietly "install vim" in_root "$root" update-alternatives --install /usr/bin/vim vim /usr/bin/vim.tiny 10
# Debian's ~/.profile puts pip's scripts on the PATH only if their directory exists at login.
quietly "prepare the user's home" in_root "$root" install -d -o user -g user /home/user/.local{,/bin}
# With fqdn, every sudo would look up the sandbox's own name and be reported as blocked.
install -m 440 /dev/stdin "$root/etc/sudoers.d/user" <<'END'
Defaults !fqdn
Defaults env_keep += "SSL_CERT_FILE REQUESTS_CA_BUNDLE PIP_CERT NODE_EXTRA_CA_CERTS GIT_SSL_CAINFO CURL_CA_BUNDLE"
user ALL=(ALL:ALL) NOPASSWD: ALL
END
quietly "configure sudo" in_root "$root" visudo --check
# A sandbox is disposable, so its system Python needs no protection from pip.
cat >"$root/etc/pip.conf" <<'END'
[global]
break-system-packages = true
disable-pip-version-check = true
root-user-action = ignore
END

! declare -F customise >/dev/null || customise "$root"

# A .pyc is valid only while its source keeps the time that it was compiled at.
step "compiling Python's modules"
built=$EPOCHSECONDS
find "$root/usr" "$root/etc" -type f -name '*.py' -exec touch --date="@$built" {} +
# shellcheck disable=SC2016 # the pattern is expanded inside the image
quietly "compile Python's modules" in_root "$root" sh -c 'python3 -m compileall -q /usr/lib/python3*'

step "packing the image"
find "$root/var/log" -type f -delete
pack_erofs "$root" "$out/root.erofs" "$built"
