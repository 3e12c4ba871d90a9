#!/bin/bash
# Usage: web-linters.sh OUT
# Installs the console's type checker and linter, and the types of what console/vendor holds, in OUT/node_modules.

# shellcheck source=images/lib.sh
source "$(dirname -- "$0")/../../images/lib.sh"

readonly PACKAGES=(typescript@7.1.2 @biomejs/biome@2.6.12 @xterm/xterm@6.0.0 @xterm/addon-fit@0.11.0)

begin "$1"
step "installing ${PACKAGES[*]}"
quietly "install the console's linters" /usr/bin/npm install --prefix "$out" --cache "$work/cache" --save-exact \
    --ignore-scripts --no-package-lock --no-audit --no-fund --no-update-notifier "${PACKAGES[@]}"
