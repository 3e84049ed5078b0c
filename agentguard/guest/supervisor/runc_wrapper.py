"""Edits a container's OCI spec before runc reads it, so that its programs trust the proxy's CA.

It is first on the engine's PATH as `runc`, which covers containers and the steps of both builders. The files go below
/dev, which is in memory, so they reach no layer of an image and leave `update-ca-certificates` working.
"""

import contextlib
import itertools
import json
import os
import stat
import sys
from typing import Any

from agentguard.protocol import docker
from agentguard.sandbox import syscalls

SETTINGS = f"{docker.ENGINE_DIR}/containers.json"
INSIDE = "/dev/.agentguard"

_OWN_DIR, _CHANGES = "agentguard", "agentguard.json"  # both in the OCI bundle
_MAX_BYTES = 4 * 1024 * 1024
_OOM_SCORE = 500  # the command's, so that the guest's init is not killed in a container's place

# For each variable, the value that the container had, or None, and the one that it gets.
_Changes = dict[str, tuple[str | None, str]]


def script(python: str, runc: str) -> str:
    """Return the shell script that stands in for runc. Only the calls that start a process pay for Python."""
    edit = f"{python} -S -c 'from {__name__} import main; main()' \"$@\" </dev/null || exit"
    quoted = runc.replace("'", "'\\''")
    return f'#!/bin/sh\ncase " $* " in *" create "* | *" run "* | *" exec "*) {edit} ;; esac\nexec \'{quoted}\' "$@"\n'


def main() -> None:
    edit(sys.argv[1:], _read_json(SETTINGS))


def edit(arguments: list[str], settings: dict[str, Any]) -> None:
    """Edit the file that this command line of runc's names."""
    options = dict(itertools.pairwise(arguments))
    if bundle := options.get("--bundle"):
        spec = _read_json(path := f"{bundle}/config.json")
        changes = _add_roots(spec, bundle, settings) if settings["roots"] else {}
        _write_json(f"{bundle}/{_CHANGES}", changes)
        _apply(spec["process"], changes, settings["proxy"])
        spec["process"]["oomScoreAdj"] = spec["process"].get("oomScoreAdj") or _OOM_SCORE
        _write_json(path, spec)
    elif path := options.get("--process", ""):
        # The engine gives `docker exec` and health checks the variables that it knows of. The log is in the bundle.
        process, changes = _read_json(path), {}
        with contextlib.suppress(FileNotFoundError):
            changes = _read_json(f"{os.path.dirname(options.get('--log', ''))}/{_CHANGES}")
        _apply(process, changes, settings["proxy"])
        _write_json(path, process)


def _read_json(path: str) -> Any:
    with open(path, "rb") as file:
        return json.load(file)


def _write_json(path: str, value: object) -> None:
    with open(path, "w") as file:
        json.dump(value, file)


def _variables(process: dict[str, Any]) -> dict[str, str]:
    return {name: value for name, _, value in (entry.partition("=") for entry in process.get("env") or ())}


def _apply(process: dict[str, Any], changes: _Changes, proxy: str) -> None:
    """Change a process's variables. Drop the command's proxy variables, whose address is wrong in a container."""
    env = _variables(process)
    env = {name: value for name, value in env.items() if not (name.lower().endswith("_proxy") and value == proxy)}
    env |= {name: new for name, (old, new) in changes.items() if env.get(name) == old}
    process["env"] = [f"{name}={value}" for name, value in env.items()]


def _add_roots(spec: dict[str, Any], bundle: str, settings: dict[str, Any]) -> _Changes:
    """Mount files that have the image's roots and the task's, and return the variables that name them."""
    env, roots = _variables(spec["process"]), settings["roots"]
    image = _Image(os.path.join(bundle, spec["root"]["path"]), [one["destination"] for one in spec["mounts"]])
    system = next(filter(None, map(image.read, settings["system_bundles"])), b"")
    files: dict[str, bytes] = {}
    changes: _Changes = {}

    def add(variable: str, name: str, content: bytes) -> None:
        files[name], changes[variable] = content, (env.get(variable), f"{INSIDE}/{name}")

    ours = {name: _read(f"{roots}/{name}") for name in {*settings["variables"].values(), settings["bundle"]}}
    for variable, name in settings["variables"].items():
        if variable not in env:
            add(variable, name, ours[name] + (system if name == settings["bundle"] else b""))
        elif own := image.read(env[variable]):
            add(variable, f"{variable}.pem", ours[name] + own)
    files[settings["bundle"]] = ours[settings["bundle"]] + system
    # These two use GnuTLS, which reads no variable.
    everything = f"{INSIDE}/{settings['bundle']}"
    if "APT_CONFIG" not in env:
        add("APT_CONFIG", "apt.conf", f'Acquire::https::CaInfo "{everything}";\n'.encode())
    if "SYSTEM_WGETRC" not in env:
        add("SYSTEM_WGETRC", "wgetrc", image.read("/etc/wgetrc") + f"\nca_certificate = {everything}\n".encode())
    java = env.get("JAVA_TOOL_OPTIONS")
    if ("JAVA_HOME" in env or image.read("/usr/bin/java")) and "javax.net.ssl.trustStore=" not in (java or ""):
        files["cacerts"] = _read(f"{roots}/{settings['keystore']}")
        changes["JAVA_TOOL_OPTIONS"] = java, f"{java or ''} -Djavax.net.ssl.trustStore={INSIDE}/cacerts".lstrip()

    os.makedirs(folder := f"{bundle}/{_OWN_DIR}", exist_ok=True)
    os.chmod(folder, 0o755)
    for name, content in files.items():
        with open(f"{folder}/{name}", "wb") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(content)
    spec["mounts"].append({"destination": INSIDE, "type": "bind", "source": folder, "options": ["bind", "ro"]})
    return changes


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


class _Image:
    """A container's root file system, before anything is mounted in it."""

    def __init__(self, root: str, mount_points: list[str]) -> None:
        self._root, self._mount_points = root, tuple(f"{path.rstrip('/')}/" for path in mount_points)

    def read(self, path: str) -> bytes:
        """Return a regular file's content. Return nothing if there is none, or if a mount will cover it."""
        if not path.startswith("/") or f"{path}/".startswith(self._mount_points):
            return b""
        root = os.open(self._root, os.O_PATH)
        try:
            with open(syscalls.openat2_in_root(root, path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                return file.read(_MAX_BYTES) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else b""
        except OSError:
            return b""
        finally:
            os.close(root)
