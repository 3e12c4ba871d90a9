apiVersion: v2
name: blastwall
description: Runs unvetted code in Firecracker microVMs, with one daemon on each KVM node
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
