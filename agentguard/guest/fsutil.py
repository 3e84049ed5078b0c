"""Reads, writes and removes files, whatever the command has put in their place."""

import os
from collections.abc import Iterator, Mapping


def write_files(root: str, files: Mapping[str, str]) -> None:
    for name, content in files.items():
        path = os.path.join(root, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(os.fsencode(content))


def read_text(path: str) -> str:
    """Return a regular file's content, or "" for anything else, such as a FIFO that would block."""
    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def walk(top: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """Walk a tree like `os.walk`, but list symlinks as files, and do not recurse, so that any depth works."""
    pending = [top]
    while pending:
        folder = pending.pop()
        folders: list[str] = []
        files: list[str] = []
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    (folders if entry.is_dir(follow_symlinks=False) else files).append(entry.name)
        except OSError:
            continue
        yield folder, folders, files
        pending += (os.path.join(folder, name) for name in folders)


def remove(path: str) -> None:
    """Remove a file, a symlink or a directory tree, if it exists."""
    if os.path.isdir(path) and not os.path.islink(path):
        for folder, _, files in reversed(list(walk(path))):
            for name in files:
                os.unlink(os.path.join(folder, name))
            os.rmdir(folder)
    elif os.path.lexists(path):
        os.unlink(path)
