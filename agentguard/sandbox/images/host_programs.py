"""Brings programs of the host into an image that may have another libc: git, cp, bash, and the user's agent.

Each is mounted below PLACE with the host's loader and libraries, and a shell script starts it. Only the host's own
files are read here.
"""

import functools
import hashlib
import mmap
import os
import re
import shlex
import struct
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from agentguard.sandbox.mounts import image_root, tool_roots
from agentguard.sandbox.mounts.path_resolver import ancestors
from agentguard.sandbox.spec import Mount, MountKind

PLACE = "/run/agentguard/host"
BIN = f"{PLACE}/bin"  # last on PATH, so that the image's own programs come first
FOR_GUEST = f"{PLACE}/guest"  # first on the PATH of the guest, which needs GNU's options
GIT = f"{PLACE}/git-core/git"

_FILES = f"{PLACE}/files"
_PT_INTERP = 3
_LISTED = re.compile(r"^\s*(\S+) => (/.*) \(0x", re.MULTILINE)
_SYSTEM_LIBRARIES = ("/lib", "/usr/lib", "/nix/store/", "/gnu/store/")
_NODE_SCRIPT = re.compile(rb"#![ \t]*(?:\S*/env[ \t]+(?:-S[ \t]+)?|\S*/)node((?:[ \t]+-\S+)*)[ \t]*\r?\n")
# Distributions keep some of Node's own modules as files, at paths that are compiled into its library.
_NODE_BUILTINS = re.compile(rb"/usr/(?:share/nodejs|lib/node_modules)/[\w-]+(?=/)")
_SHIMS = ("mise", "volta-shim", "proto-shim", "snap")
_GIT_ALIASES = ("upload-pack", "receive-pack", "upload-archive")
_GIT_HELPERS = ("git-remote-http", "git-remote-https", "git-sh-i18n--envsubst")


class _Elf(NamedTuple):
    loader: str | None  # None if it is linked statically
    libraries: dict[str, str]  # the host's paths, by the names that are asked for


def _elf(path: str) -> _Elf | None:
    """Describe a 64-bit ELF program, or return None for any other file."""
    return _examine(path, os.stat(path).st_ctime_ns, _changed("/etc/ld.so.cache"))


def _changed(path: str) -> int:
    return os.stat(path).st_ctime_ns if os.path.exists(path) else 0


@functools.lru_cache(maxsize=32)
def _examine(path: str, *version: int) -> _Elf | None:
    with open(path, "rb") as file:
        if not (header := file.read(64)).startswith(b"\x7fELF\x02\x01"):
            return None
        offset, size, count = struct.unpack_from("<Q14xHH", header, 32)
        table = os.pread(file.fileno(), size * count, offset)
        segments = (struct.unpack_from("<I4xQ16xQ", table, number * size) for number in range(count))
        loaders = [os.pread(file.fileno(), length - 1, at) for kind, at, length in segments if kind == _PT_INTERP]
    if not loaders:
        return _Elf(None, {})
    loader = os.fsdecode(loaders[0].rstrip(b"\0"))
    listed = subprocess.run([loader, "--list", path], env={}, stdin=subprocess.DEVNULL, capture_output=True).stdout
    return _Elf(loader, {name: found for name, found in _LISTED.findall(os.fsdecode(listed)) if "/" not in name})


def _script(path: str, *lines: str) -> Mount:
    return Mount(MountKind.FILE, path, "".join(f"{line}\n" for line in ("#!/bin/sh", *lines)))


def _show(path: str) -> Mount:
    return Mount(MountKind.RO_BIND, _FILES + path, path)


def _with_loader(program: str, elf: _Elf, by_link: str | None = None) -> tuple[str, list[Mount]]:
    """Return the words that start a program by the host's loader, and the mounts of its libraries."""
    if not elf.loader:
        return shlex.quote(by_link or _FILES + program), []
    folder = f"{PLACE}/lib/{hashlib.sha256(os.fsencode(program)).hexdigest()[:8]}"
    mounts, links = [], {"ld.so": elf.loader, **elf.libraries}
    for name, path in links.items():
        mounts += [_show(real := os.path.realpath(path)), Mount(MountKind.SYMLINK, f"{folder}/{name}", _FILES + real)]
    return shlex.join([f"{folder}/ld.so", "--library-path", folder, by_link or _FILES + program]), mounts


def git(program: str, *, whole: bool) -> list[Mount]:
    """Return the mounts that put the host's git at GIT. With `whole` it is on PATH too, and has its helpers."""
    core, place = _exec_path(program, _changed(program)), os.path.dirname(GIT)
    templates = os.path.normpath(f"{core}/../../share/git-core/templates")
    lines = [f"export GIT_EXEC_PATH={place}"]
    mounts = [_script(f"{place}/git-{name}", f'exec {GIT} {name} "$@"') for name in _GIT_ALIASES]
    programs = {"git": f"{core}/git" if os.path.exists(f"{core}/git") else program}
    if whole:
        mounts.append(Mount(MountKind.SYMLINK, f"{BIN}/git", GIT))
        programs |= {name: f"{core}/{name}" for name in _GIT_HELPERS if os.path.exists(f"{core}/{name}")}
        for child in os.scandir(core):
            if child.is_file(follow_symlinks=False) and _is_shell_text(child.path):
                mounts.append(Mount(MountKind.RO_BIND, f"{place}/{child.name}", child.path))
        if os.path.isdir(templates):
            mounts.append(_show(templates))
            lines.append(f'export GIT_TEMPLATE_DIR="${{GIT_TEMPLATE_DIR:-{_FILES}{templates}}}"')
    for name, path in programs.items():
        if elf := _elf(real := os.path.realpath(path)):
            words, libraries = _with_loader(real, elf)
            mounts += [_show(real), *libraries, _script(f"{place}/{name}", *lines, f'exec {words} "$@"')]
    return mounts


@functools.lru_cache(maxsize=4)
def _exec_path(program: str, version: int) -> str:
    said = subprocess.run([program, "--exec-path"], env={"PATH": os.defpath}, cwd="/", capture_output=True).stdout
    return os.path.realpath(os.fsdecode(said).strip() or os.path.dirname(program))


def _is_shell_text(path: str) -> bool:
    with open(path, "rb") as file:
        return (start := file.read(9)) == b"#!/bin/sh" or (start.startswith(b"#") and not start.startswith(b"#!"))


def tool(program: str | None, folder: str) -> list[Mount]:
    """Return the mounts that put a native program of the host into BIN or FOR_GUEST."""
    if not program or not (elf := _elf(real := os.path.realpath(program))):
        return []
    name = os.path.basename(program)
    link = Mount(MountKind.SYMLINK, f"{PLACE}/names/{name}", _FILES + real)  # one file may be many programs
    words, libraries = _with_loader(real, elf, link.path)
    return [_show(real), link, *libraries, _script(f"{folder}/{name}", f'exec {words} "$@"')]


def agent(name: str, program: str, node: str | None, root: str) -> list[Mount]:
    """Return the mounts that put a native program, or a script for Node, on PATH. Return none for another kind."""
    real = os.path.realpath(program)
    if os.path.basename(real) in _SHIMS:
        return []
    if elf := _elf(real):
        return [_show(_installation(real)), *_native(f"{BIN}/{name}", real, elf, root)]
    with open(real, "rb") as file:
        script = _NODE_SCRIPT.match(file.read(256))
    if not script or not node or not (interpreter := _node(os.path.realpath(node), root)):
        return []
    words = shlex.join([f"{BIN}/node", *os.fsdecode(script[1]).split(), _FILES + real])
    return [_show(_installation(real)), *interpreter, _script(f"{BIN}/{name}", f'exec {words} "$@"')]


def _installation(program: str) -> str:
    """Return what a program needs around it: its npm package with its dependencies, its release, or only itself."""
    around = ancestors(program)
    if not (modules := [folder for folder in around if folder.endswith("/node_modules")]):
        return next(filter(tool_roots.RELEASE.fullmatch, around), program)
    if not modules[-1].endswith("/lib/node_modules"):
        return modules[-1]  # the dependencies are beside it, except where npm has installed it globally
    names = program.removeprefix(f"{modules[-1]}/").split("/")
    return os.path.join(modules[-1], *names[: 2 if names[0].startswith("@") else 1])


def _native(path: str, program: str, elf: _Elf, root: str, more_words: str = "") -> Iterator[Mount]:
    """Yield a script that starts a program directly if it can, since an agent may run /proc/self/exe again.

    For that, an image with no loader of that name gets the host's, and its libraries where that loader looks.
    """
    words, libraries = _with_loader(program, elf)
    yield from libraries
    lines = [f'exec {words}{more_words} "$@"']
    if elf.loader:
        if not image_root.has_file(root, elf.loader):
            for one in (elf.loader, *elf.libraries.values()):
                if one.startswith(_SYSTEM_LIBRARIES) and not image_root.resolve(root, one)[1]:
                    yield Mount(MountKind.SYMLINK, os.path.normpath(one), _FILES + os.path.realpath(one))
        inside = shlex.quote(_FILES + program)
        listing = f"$({shlex.quote(elf.loader)} --list {inside} 2>&1 || echo not found)"
        lines.insert(0, f'case {listing} in *"not found"*) ;; *) exec {inside} "$@" ;; esac')
    yield _script(path, *lines)


def _node(program: str, root: str) -> list[Mount]:
    if os.path.basename(program) in _SHIMS or not (elf := _elf(program)):
        return []
    # Started by a loader, Node takes that for its own path, which it needs to fork.
    preload = Mount(MountKind.FILE, f"{PLACE}/exec-path.cjs", f'process.execPath = "{BIN}/node";\n')
    mounts = [_show(program), preload, *_native(f"{BIN}/node", program, elf, root, f" --require {preload.path}")]
    for library in (path for name, path in elf.libraries.items() if name.startswith("libnode.")):
        for folder in filter(os.path.isdir, _builtins(library, _changed(library))):
            if not image_root.resolve(root, folder)[1]:
                mounts.append(Mount(MountKind.RO_BIND, folder, os.path.realpath(folder)))
    return mounts


@functools.lru_cache(maxsize=2)
def _builtins(library: str, version: int) -> list[str]:
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return sorted(set(map(os.fsdecode, _NODE_BUILTINS.findall(content))))
