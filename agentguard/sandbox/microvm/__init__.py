"""The microVM back end: a Linux kernel of its own, two disks, one transport to the daemon, and no network device.

An `image` is a `kernel` and a read-only root; `build` makes one. A `vm` is a VMM, `qemu` or `firecracker`, in a jail,
with a guest that has answered. `guest.supervisor.microvm_init` runs in it and builds the spec's root there, from the
image and from the copies that `file_sync` sends of whatever else the spec mounts. `snapshots` saves a VM its boot,
and the `pool` keeps VMs that no task has used.
"""
