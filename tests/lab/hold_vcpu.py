"""Keeps one vCPU that never runs.

KVM patches its own code when the first vCPU with a disabled APIC comes and when the last one goes,
which is at every restore. A second emulated CPU can then run a stale copy, and the kernel panics.
"""

import fcntl
import os
import signal

KVM_CREATE_VM, KVM_CREATE_VCPU, KVM_CREATE_IRQCHIP = 0xAE01, 0xAE41, 0xAE60

vm = fcntl.ioctl(os.open("/dev/kvm", os.O_RDWR), KVM_CREATE_VM, 0)
fcntl.ioctl(vm, KVM_CREATE_IRQCHIP, 0)
fcntl.ioctl(vm, KVM_CREATE_VCPU, 0)
signal.pause()
