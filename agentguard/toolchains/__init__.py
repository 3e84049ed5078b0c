"""The package indexes that the user's own tools are set to use.

A tool's *settings* are its config files and variables outside the repository. They name *indexes*; with
none named, the tool has a *default*, which only the tool can tell. An index may keep its files on another
host, which only the index can tell.
"""
