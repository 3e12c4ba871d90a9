#!/bin/bash
# Usage: interpreter.sh OUT
# Builds OUT/root.erofs, the root of the `code-interpreter-v1` template: base.sh, with Debian's
# Jupyter kernel and data libraries, and the server in interpreter/.

set -euo pipefail

here=$(dirname -- "$0")
readonly ADDED=(python3-{ipykernel,matplotlib,numpy,pandas,tornado,zmq})

# shellcheck disable=SC2154 # base.sh sets $root
add_interpreter() {
    step "adding the code interpreter"
    install -D -m 644 -t "$root/usr/lib/python3/dist-packages/blastwall_interpreter" "$here"/interpreter/*.py
    install -D -m 755 "$here/interpreter/control.sh" "$root/usr/libexec/blastwall-interpreter"
    # Python looks for pip's packages only if their directory exists when it starts. The import
    # leaves a list of fonts in the user's cache.
    quietly "prepare the user's Python" in_root --userspec=1000:1000 "$root" env HOME=/home/user python3 -c \
        'import os, site, matplotlib.font_manager; os.makedirs(site.getusersitepackages())'
}

recipe=$(<"$here/base.sh")
list='readonly PACKAGES=(' compiling='step "compiling'
if [[ $recipe != *"$list"*$'\n'"$compiling"* ]]; then
    echo "error: base.sh has no list of packages, or no last steps, to add to" >&2
    exit 1
fi
recipe=${recipe/"$list"/"$list ${ADDED[*]}"}
eval "${recipe/$'\n'"$compiling"/$'\n'"add_interpreter; $compiling"}"
