"""What the back ends with a kernel of their own have in common.

Such a sandbox shares one *wire* with the daemon and nothing else. `mux` carries many *streams* over it: the
guest's channel, the talk with the *supervisor*, which builds the sandbox from within, and each connection.
`host` is the daemon's end and `inside` the other. The code inside runs on the `runtime`, a copy of our own
Python. The kernel's `program`, runsc or a VMM, runs in a jail.
"""
