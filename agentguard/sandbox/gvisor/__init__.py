"""The gVisor back end: a kernel in user space, between the command and the host's kernel.

A jail mounts the spec's tree and runs `runsc` on it, with the OCI `bundle`. `guest.supervisor.gvisor_init` runs under
gVisor.
"""
