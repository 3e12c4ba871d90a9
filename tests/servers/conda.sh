#!/bin/bash
# Usage: conda.sh OUT
# Puts an S3 server, helm, and a Kubernetes API server with its etcd in OUT/bin. Debian has no builds of most.

# shellcheck source=images/lib.sh
source "$(dirname -- "$0")/../../images/lib.sh"

readonly PACKAGES=(seaweedfs=4.18 kubernetes-helm=4.2.0 kubernetes-server=1.34.3 etcd=3.4.16)

begin "$1"
step "installing ${PACKAGES[*]}"
quietly "install them from conda-forge, which needs micromamba on root's PATH" \
    micromamba create --yes --prefix "$work/env" --channel conda-forge "${PACKAGES[@]}"
install -D -t "$out/bin" "$work"/env/bin/{weed,helm,kube-apiserver,etcd}
