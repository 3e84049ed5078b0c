"""What the unpacking jail runs, here with no jail around it, so that nothing else guards the files outside."""

import gzip
import os
import random
import tarfile

import pytest

from agentguard.errors import AgentGuardError
from agentguard.sandbox.images import unpack
from agentguard.sandbox.images.archives import zstd
from agentguard.sandbox.images.unpack_messages import UnpackRequest, UnpackSource

from support.registry import digest, hard_link, layer, symlink
from support.user import write


def apply(place, *layers, compress=bytes, diff_id=digest, **limits):
    """Give each path of the root with its content, its target or None."""
    (root := place / "root").mkdir(exist_ok=True)
    sources = [
        UnpackSource(str(write(place / f"layer{number}", compress(one))), diff_id(one))
        for number, one in enumerate(layers)
    ]
    limits = {"max_bytes": 1 << 40, "max_files": 10_000, "max_ratio": 100, "free_bytes": 1 << 40} | limits
    unpack.Unpacking(str(root), UnpackRequest(sources=sources, **limits)).run()
    found = (os.path.join(folder, name) for folder, folders, files in os.walk(root) for name in folders + files)
    return {os.path.relpath(path, root): _content(path) for path in found}


def _content(path):
    if os.path.islink(path):
        return f"-> {os.readlink(path)}"
    if os.path.isdir(path):
        return None
    with open(path) as file:
        return file.read()


def device(name, major, minor, kind=tarfile.CHRTYPE):
    return name, "", {"type": kind, "devmajor": major, "devminor": minor}


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd.compress])
def test_whiteouts_delete_only_what_lower_layers_have(place, compress):
    lower = layer(
        *((name, "old") for name in ("a/gone", "a/kept", "tree/x/y", "o/old", "o/sub/old", "same", "f", "d/x"))
    )
    upper = layer(
        *(("a/.wh.gone", ""), (".wh.tree", ""), (".wh.never", ""), ("nowhere/.wh.x", ""), (".wh..wh.plnk/1", "")),
        *(("o/sub/before", "new"), ("o/.wh..wh..opq", ""), ("o/after", "new")),
        *(("same", "new"), (".wh.same", ""), ("f/", ""), ("f/x", "new"), ("d", "new")),
    )
    assert apply(place, lower, b"", upper, compress=compress) == {
        **dict.fromkeys(("a", "o", "o/sub", "f")),
        **dict.fromkeys(("o/sub/before", "o/after", "same", "f/x", "d"), "new"),
        "a/kept": "old",
    }


def test_what_honest_images_hold_is_taken(place):
    lower = layer(
        *(("./", ""), ("usr/lib/", "", {"mode": 0o555}), symlink("lib", "usr/lib"), symlink("bin/sh", "/bin/dash")),
        *(("/etc/shadow", "first", {"mode": 0}), hard_link("etc/twin", "./etc/shadow"), symlink("usr/up", "../etc")),
        *(
            ("bin/su", "", {"mode": 0o6755, "mtime": 1234}),
            device("dev/null", 1, 3),
            ("p", "", {"type": tarfile.FIFOTYPE}),
        ),
    )
    found = apply(place, lower, layer(("lib/new", "through"), ("etc/shadow", "second")))
    assert {name: text for name, text in found.items() if text is not None} == {
        "lib": "-> usr/lib",
        "bin/sh": "-> /bin/dash",
        "usr/up": "-> ../etc",
        "bin/su": "",
        "usr/lib/new": "through",
        "etc/shadow": "second",
        "etc/twin": "first",
    }
    status = (place / "root/bin/su").stat()
    assert (status.st_mode & 0o7777, status.st_mtime) == (0o755, 1234)


HOSTILE = {
    "leads outside the root": lambda out: [("../outside/file", "x")],
    "through a link that leads outside": lambda out: [symlink("l", out), ("l/file", "x")],
    "reached through a link": lambda out: [symlink("l", out), ("l/.wh.file", "")],
    "through a link": lambda out: [symlink("l", out), ("l/.wh..wh..opq", "")],
    "a link that leads outside the root": lambda out: [symlink("a", "."), symlink("l", "a/.."), ("l/outside/file", "")],
    "symbolic link that leads outside": lambda out: [symlink("a/l", "../../outside")],
    "in a circle": lambda out: [symlink("l", "l"), ("l/x", "")],
    "hard link to a file outside": lambda out: [hard_link("h", out / "file")],
    "'h' leads outside": lambda out: [hard_link("h", "../outside/file")],
    "'h' is reached through": lambda out: [symlink("l", out), hard_link("h", "l/file")],
    "names no file": lambda out: [(".wh...", "")],
    "'dev/sda' is a device": lambda out: [device("dev/sda", 8, 0, tarfile.BLKTYPE)],
    "'dev/null' is a device": lambda out: [device("dev/null", 1, 1)],
    "'etc/null' is a device": lambda out: [device("etc/null", 1, 3)],
    "more than 2048 bytes": lambda out: [("d/" * 1100 + "x", "")],
}


@pytest.mark.parametrize("says", HOSTILE)
def test_a_hostile_member_is_refused_and_nothing_outside_changes(place, says):
    outside = write(place / "outside/file", "the user's")
    with pytest.raises(AgentGuardError, match=f"layer 1 of 1 is refused: .*{says}"):
        apply(place, layer(*HOSTILE[says](outside.parent)))
    assert (outside.read_text(), outside.stat().st_nlink, os.listdir(outside.parent)) == ("the user's", 1, ["file"])


def test_a_file_replaces_a_link_and_is_not_written_through_it(place):
    outside = write(place / "outside/file", "the user's")
    lower = layer(symlink("f", outside), symlink("d", outside.parent))
    assert apply(place, lower, layer(("f", "x"), ("d/", ""), ("d/file", "x"))) == {"f": "x", "d": None, "d/file": "x"}
    assert outside.read_text() == "the user's"


def test_no_mixture_of_members_reaches_outside(place):
    outside, chance = write(place / "outside/a", "the user's"), random.Random(1)

    def path():
        return "/".join(
            chance.choices(["a", "b", "..", ".", ".wh.a", "outside"], [6, 4, 1, 1, 1, 1], k=chance.randint(1, 3))
        )

    kinds = (
        *(lambda: (path(), "x"), lambda: (path() + "/", ""), lambda: hard_link(path(), path())),
        lambda: symlink(path(), chance.choice([path(), outside, outside.parent, "..", "."])),
    )
    taken = 0
    for _ in range(150):
        try:
            taken += bool(apply(place, layer(*(chance.choice(kinds)() for _ in range(3)))))
        except AgentGuardError as error:
            assert "is refused" in error.message
    assert taken > 10
    assert (outside.read_text(), outside.stat().st_nlink, os.listdir(outside.parent)) == ("the user's", 1, ["a"])
    assert sorted(os.listdir(place)) == ["layer0", "outside", "root"]


def header(size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo("large")
    info.size, info.type = size, kind
    return info.tobuf()


@pytest.mark.parametrize(
    ("says", "content", "options"),
    [
        ("as a bomb does", header(1 << 32), {}),
        ("as a bomb does", layer(("a", "")) + bytes(2 << 20), {"compress": gzip.compress}),
        ("as a bomb does", layer(*[("a", "")] * 600), {"compress": gzip.compress}),
        ("a header claims", header(1 << 30, tarfile.XHDTYPE), {}),
        ("images.max_size", header(1 << 20), {"max_bytes": 1 << 19}),
        ("images.max_files", layer(*[("a", "")] * 3), {"max_files": 2}),
        ("no room", header(1 << 20), {"free_bytes": 1 << 19}),
        ("the wrong digest", layer(("a", "")), {"diff_id": lambda content: digest(b"other")}),
        ("cannot read layer 1", header(4096) + b"cut", {}),
        ("cannot read layer 1", layer(("a", "")), {"compress": lambda content: gzip.compress(content)[:-9]}),
        ("cannot read layer 1", b"no archive" * 100, {}),
        ("bad checksum", header(0) + b"X" + header(0)[1:] + layer(("b", "")), {}),
        ("truncated header", header(0) + header(0)[:100], {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bombs_and_damage_are_named(place, monkeypatch, says, content, options):
    monkeypatch.setattr(unpack, "BEYOND_RATIO_BYTES", 1 << 20)
    with pytest.raises(AgentGuardError, match=says):
        apply(place, content, **options)


def test_a_higher_ratio_lets_a_sparse_layer_in(place, monkeypatch):
    monkeypatch.setattr(unpack, "BEYOND_RATIO_BYTES", 0)
    zeros = layer(("a", bytes(1 << 20)))
    with pytest.raises(AgentGuardError, match="bomb"):
        apply(place, zeros, compress=gzip.compress)
    assert list(apply(place, zeros, compress=gzip.compress, max_ratio=2000)) == ["a"]
