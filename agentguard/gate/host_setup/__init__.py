"""Finds the paths of a repository that the user's own set-up runs or loads.

`discovery` inspects git's configuration, the environment and HOME. `tracer` follows a command or a script to the files
that it names, with `python` and `manifests` for those kinds of command.
Nothing here runs a command that it finds.
"""
