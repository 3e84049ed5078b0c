"""Runs sandboxes in containers of the user's Podman or Docker, on this machine or another.

The *engine* is reached only through its own command-line *client*. A sandbox's `layout` says how its mounts become the
engine's volumes and an image. The *loader*, a container in which no task's code runs, fills the volume of copies, which
the task's container can only read. A *monitor* holds the client that carries a container's stdio, and removes the
container when its runner has gone. `records` say which engine has a task's volumes.
"""
