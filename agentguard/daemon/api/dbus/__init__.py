"""The daemon on a session bus.

A `Link` is the connection. Over it the `Face` serves `org.agentguard.Daemon1`, whose methods are in `methods`,
and the `Notifier` puts questions to the desktop. `presence` runs the two for as long as the bus lasts.
"""
