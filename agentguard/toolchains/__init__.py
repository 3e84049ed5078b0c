"""The user's language toolchains, as a task needs them: their indexes, environments and download caches.

Each tool has a module that ends in its `Toolchain`, and `registry` lists them. A tool's *settings* are its config files
and variables outside the repository. They name *indexes*; with none named, the tool has a *default*, which only the
tool can tell. An index may keep its files on another host, which only the index can tell. An *environment* is where a
project's installed dependencies are.
"""
