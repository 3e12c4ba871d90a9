#!/bin/bash
# Usage: node.sh OUT
# Installs E2B's JavaScript SDKs, and the compiler for the TypeScript example, in OUT/node_modules.

# shellcheck source=images/lib.sh
source "$(dirname -- "$0")/../../images/lib.sh"

readonly PACKAGES=(e2b@2.62.1 @e2b/code-interpreter@2.9.1 typescript@7.1.2 @types/node@20.19.9)

begin "$1"
step "installing ${PACKAGES[*]}"
quietly "install the JavaScript clients" /usr/bin/npm install --prefix "$out" --cache "$work/cache" --save-exact \
    --ignore-scripts --no-package-lock --no-audit --no-fund --no-update-notifier "${PACKAGES[@]}"
