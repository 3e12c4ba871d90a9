#!/bin/bash
# Usage: python.sh OUT
# Installs other people's Python clients, which the black-box suite drives: OUT/host for this host's
# Python, and OUT/lab for the lab's.

# shellcheck source=images/lib.sh
source "$(dirname -- "$0")/../../images/lib.sh"

readonly CLIENTS=(e2b==2.68.0 e2b-code-interpreter==2.11.15 mcp==2.4.1) BROWSER=playwright==1.66.1 LAB_PYTHON=3.13

begin "$1"
pip=(/usr/bin/python3 -m pip install --no-cache-dir --only-binary :all: --ignore-installed)
step "installing ${CLIENTS[*]} $BROWSER"
quietly "install the clients" "${pip[@]}" --target "$out/host" "${CLIENTS[@]}" "$BROWSER"
quietly "install the clients for the lab" "${pip[@]}" --target "$out/lab" --python-version "$LAB_PYTHON" --no-compile \
    "${CLIENTS[@]}"
