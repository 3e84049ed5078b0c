"""Reading, writing and removing files, whatever the command has put in their place."""

import os
import shutil
from collections.abc import Mapping


def write_files(root: str, files: Mapping[str, str]) -> None:
    for name, content in files.items():
        path = os.path.join(root, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(os.fsencode(content))


def read_text(path: str) -> str:
    """A regular file's content; nothing for anything else, such as a FIFO that would block."""
    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)
