"""The microVM: a Linux kernel of its own, with two disks, one wire to the daemon, and no network device.

An `image` is a `kernel` and a read-only root; `build` makes one. A `machine` is a VMM, `qemu` or `firecracker`,
in a jail, with a guest that has answered. `inside` runs in it and builds the plan's root there, from the image
and from `copies` of whatever else the plan shows. The `pool` keeps machines that no task has used.
"""
