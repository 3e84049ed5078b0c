"""Sandboxes.

A `Plan` says what a sandbox contains, as data. A `Backend` turns it into a `Sandbox`, in which the guest
is running. `view` makes the plan; it is the same for every back end.
"""
