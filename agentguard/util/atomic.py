"""Replaces a file atomically: a reader sees the old content or the new, even after a crash."""

import os


def replace(path: str, content: bytes, *, mode: int = 0o600, durable: bool = False) -> None:
    """Write a temporary file and rename it over `path`. `durable` adds an fsync against power loss. Raises OSError."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name[:200]}.{os.urandom(4).hex()}")
    with open(os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb") as file:
        try:
            os.fchmod(file.fileno(), mode)
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
            os.replace(draft, path)
        except OSError:
            os.unlink(draft)
            raise
