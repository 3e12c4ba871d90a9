#!/bin/bash
# Usage: firecracker.sh OUT URL SHA256
# Leaves OUT/firecracker and OUT/jailer from a release archive. Nothing reads the archive's
# contents until its hash has matched.

# shellcheck source=images/lib.sh
source "$(dirname -- "$0")/lib.sh"

(($# == 3)) || die "usage: $0 OUT URL SHA256"
url=$2 expected=${3,,}
[[ $expected =~ ^[0-9a-f]{64}$ ]] || die "a SHA-256 is 64 hexadecimal digits"
begin "$1"
need curl:curl
shown=$(hide_credentials <<<"$url")

step "downloading $shown"
curl --fail --silent --show-error --location --globoff --proto '=http,https' --retry 2 \
    --connect-timeout 20 --max-time 600 --max-filesize 256M --output "$work/release.tgz" --url "$url" ||
    die "cannot download Firecracker from $shown" \
        "check the network and https_proxy, or configure your own copies of firecracker and jailer"

read -r actual _ < <(sha256sum <"$work/release.tgz")
[[ $actual == "$expected" ]] ||
    die "$shown has SHA-256 $actual, not $expected" "a proxy may have changed the download; nothing was unpacked"

mkdir "$work/release"
quietly "unpack $shown" tar --extract --gzip --no-same-owner --file "$work/release.tgz" --directory "$work/release"
for name in firecracker jailer; do
    found=("$work"/release/*/"$name"-v*-"$MACHINE")
    [[ ${#found[@]} == 1 && -f ${found[0]} ]] || die "$shown does not hold one $name for $MACHINE"
    install -m 755 "${found[0]}" "$work/$name"
done
mv "$work/firecracker" "$work/jailer" "$out"
