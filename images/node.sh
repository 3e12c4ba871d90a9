#!/bin/bash
# Usage: node.sh OUT
# Builds OUT/root.erofs, the root of the `node` template: base.sh, with Debian's Node.js and npm.
# Adding them to base's finished image would be quicker, but older erofs-utils cannot unpack one.

MORE_PACKAGES=(nodejs npm)
# shellcheck source=images/base.sh
source "$(dirname -- "$0")/base.sh"
