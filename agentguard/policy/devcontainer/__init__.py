"""A repository's `devcontainer.json`: finding it, and reading the part of it that stays inside a sandbox.

Whoever wrote the repository wrote the file. Until the user has trusted its exact content, a start only hashes it.
"""
