#!/bin/bash
# Usage: node.sh OUT
# Builds OUT/root.erofs, the root of the `node` template: base.sh, with Debian's Node.js and npm.
# Adding them to base's finished image would be quicker, but older erofs-utils cannot unpack one.

set -euo pipefail

recipe=$(<"$(dirname -- "$0")/base.sh")
list='readonly PACKAGES=('
if [[ $recipe != *"$list"* ]]; then
    echo "error: base.sh has no list of packages to add to" >&2
    exit 1
fi
eval "${recipe/"$list"/"$list nodejs npm"}"
