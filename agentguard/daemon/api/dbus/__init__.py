"""The daemon's API on a D-Bus session bus.

Over a `BusConnection`, `DBusService` serves `org.agentguard.Daemon1`, whose methods are in `methods`, and `Notifier`
shows approvals as desktop notifications. `session` runs the two for as long as the bus lasts.
"""
