"""gVisor: a kernel in user space, between the command and the host's.

A jail puts the plan's tree together and runs `runsc` on it, as the `bundle` says. `inside` runs under gVisor.
"""
