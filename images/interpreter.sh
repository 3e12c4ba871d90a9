#!/bin/bash
# Usage: interpreter.sh OUT
# Builds OUT/root.erofs, the root of the `code-interpreter-v1` template: base.sh, with Debian's
# Jupyter kernel and data libraries, and the server in interpreter/.

here=$(dirname -- "$0")
MORE_PACKAGES=(python3-{ipykernel,matplotlib,numpy,pandas,tornado,zmq})

customise() {
    step "adding the code interpreter"
    install -D -m 644 -t "$1/usr/lib/python3/dist-packages/blastwall_interpreter" "$here"/interpreter/*.py
    install -D -m 755 "$here/interpreter/control.sh" "$1/usr/libexec/blastwall-interpreter"
    # Python looks for pip's packages only if their directory exists when it starts. The import
    # leaves a list of fonts in the user's cache.
    quietly "prepare the user's Python" in_root --userspec=1000:1000 "$1" env HOME=/home/user python3 -c \
        'import os, site, matplotlib.font_manager; os.makedirs(site.getusersitepackages())'
}

# shellcheck source=images/base.sh
source "$here/base.sh"
