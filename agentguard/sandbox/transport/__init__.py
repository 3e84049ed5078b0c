"""What gVisor, the microVM and the container back end have in common.

Such a sandbox shares one byte stream with the daemon, the *transport*, and nothing else. `protocol.mux` carries many
*streams* over it: the guest's channel, each network connection, and the channel to the *supervisor*, which builds the
sandbox from within. `host_end` is the daemon's end, and `guest.supervisor.guest_end` the other. The code inside runs on
the `python_bundle`, a copy of our own Python. runsc or the VMM runs as a `jailed_process`.
"""
