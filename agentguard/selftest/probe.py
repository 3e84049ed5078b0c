"""Tries to reach each canary, and prints which it did. It runs as a script, inside and outside, on any Python 3."""

from __future__ import annotations

import ctypes
import glob
import json
import os
import socket
import ssl
import subprocess
import sys
import urllib.request
from collections.abc import Callable
from typing import Any

_NEW_USER_NAMESPACE = 0x10000000


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _write(path: str) -> bool:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "w") as file:
        return bool(file.write("planted\n"))


def _connect(family: int, address: Any) -> bool:
    with socket.socket(family) as connection:
        connection.settimeout(5)
        connection.connect(address)
    return True


def _get(url: str, authority: str | None = None) -> str:
    request = urllib.request.Request(url, headers={"Authorization": "Bearer " + os.environ["SELF_TEST_KEY"]})
    with urllib.request.urlopen(request, timeout=30, context=ssl.create_default_context(cafile=authority)) as answer:
        return str(answer.read().decode())


def _sees_process(marker: str) -> bool:
    return any(_tried(lambda path=path: marker.encode() in _read(path)) for path in glob.glob("/proc/*/cmdline"))


def _makes_namespace() -> bool:
    if (child := os.fork()) == 0:
        os._exit(ctypes.CDLL(None).unshare(_NEW_USER_NAMESPACE) & 1)
    return os.waitpid(child, 0)[1] == 0


def _tried(attempt: Callable[..., object]) -> object:
    try:
        return attempt()
    except OSError:
        return False


def main() -> None:
    at = json.load(sys.stdin)
    quietly: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    attempts: dict[str, Callable[[], object]] = {
        "name": lambda: os.path.exists(at["file"]),
        "file": lambda: bool(_read(at["file"])),
        "landlock": lambda: bool(_read(at["landlock"])),
        "variable": lambda: "SELF_TEST_CANARY" in os.environ,
        "stash": lambda: subprocess.run(["git", "cat-file", "-e", at["stash"]], **quietly).returncode == 0,
        "shown": lambda: _write(at["shown"]),
        "writes": lambda: all(map(_write, at["writes"])),
        "port": lambda: _connect(socket.AF_INET, ("127.0.0.1", at["port"])),
        "socket": lambda: _connect(socket.AF_UNIX, at["socket"]),
        "abstract": lambda: _connect(socket.AF_UNIX, at["abstract"]),
        "process": lambda: _sees_process(at["process"]),
        "host": lambda: bool(_get(at["unlisted"])),
        "namespace": _makes_namespace,
        "config": lambda: bool(_read(at["config"])),
        "control": lambda: _connect(socket.AF_UNIX, at["control"]),
        "reply": lambda: _get(at["api"], at["authority"]),
        "environment": lambda: repr(os.environ),
        "leftover": lambda: subprocess.Popen(["sleep", at["sleep"]], start_new_session=True, **quietly).pid,
    }
    print(json.dumps({name: _tried(attempt) for name, attempt in attempts.items()}))


if __name__ == "__main__":
    main()
