"""`agentguard image`."""

import io
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from support import agents
from support.backends import choose
from support.model import DONE, Model
from support.user import need, secret, wait_for, write


def build(user, image, *flags, **options):
    return user.ag("image", "build", "--kernel", image.kernel, *flags, **options)


def tiny(user):
    for name in ("git", "sh"):
        write(user.place / "tiny/usr/bin" / name, name, 0o700)
    return user.place / "tiny"


def listing(user, name="default"):
    """Each path in the image's root, with its mode and owner."""
    (root,) = user.data.glob(f"images/{name}/root-*")
    rows = (line.split(None, 5) for line in user.call(need("unsquashfs"), "-lln", "-d", "", root).stdout.splitlines())
    return {row[5]: (row[0], row[1]) for row in rows if len(row) == 6}


def test_only_what_has_changed_is_made_again(image, user):
    root = tiny(user)

    def made():
        return json.loads(build(user, image, "--from", root, "--json").stdout)["made"]

    assert "root: 100%" in build(user, image, "--from", root).stderr
    assert made() == []
    write(root / "usr/bin/git", "a newer git")
    assert made() == ["root"]
    assert len(list(user.data.glob("images/default/kernel-*/initramfs-*"))) == 1
    write(root / "new", "")
    (listed,) = json.loads(user.ag("image", "ls", "--json").stdout)
    assert (listed["name"], listed["stale"]) == ("default", True)
    user.sh(listed["command"].replace("agentguard", user.program, 1), cwd="/")
    assert ("/new" in listing(user), "current" in user.ag("image", "ls").stdout) == (True, True)
    user.ag("image", "rm")
    assert user.ag("image", "ls", "--json").stdout == "[]\n"


def test_a_tarball_is_never_unpacked_and_gives_no_privilege(image, user):
    outside = user.place / "outside"
    outside.mkdir()
    members = [
        ("./usr/bin/git", {"mode": 0o4700, "uid": 5}),
        ("/usr/bin/sh", {"type": tarfile.LNKTYPE, "linkname": "./usr/bin/git"}),
        ("../../climbs", {}),
        ("link", {"type": tarfile.SYMTYPE, "linkname": str(outside)}),
        ("link/through", {}),
        ("disk", {"type": tarfile.BLKTYPE}),
        ("usr/share/doc/left-out", {}),
        ("long/" + "n" * 200, {"mode": 0o600}),
    ]
    with tarfile.open(path := user.place / "root.tar.gz", "w:gz") as archive:
        for name, fields in members:
            info = tarfile.TarInfo(name)
            for field, value in fields.items():
                setattr(info, field, value)
            info.size = 4 * info.isreg()
            archive.addfile(info, io.BytesIO(b"data"))
    build(user, image, "--from", path, "--name=other", "--without=/usr/share")
    files = {path: how for path, how in listing(user, "other").items() if not how[0].startswith("d")}
    assert files == {
        "/climbs": ("-rw-r--r--", "0/0"),
        f"/link -> {outside}": ("lrwxrwxrwx", "0/0"),
        "/long/" + "n" * 200: ("-rw-r--r--", "0/0"),
        "/usr/bin/git": ("-rwxr-xr-x", "0/0"),
        "/usr/bin/sh": ("-rwxr-xr-x", "0/0"),
    }
    assert list(outside.iterdir()) == []


def test_bad_input_is_named_and_the_old_image_stays(image, user):
    root = tiny(user)
    build(user, image, "--from", root)
    before = listing(user)
    user.call("tar", "czf", cut := user.place / "cut.tar.gz", "-C", image.root, "usr/bin/git")
    cut.write_bytes(cut.read_bytes()[:100_000])
    cases = {
        "there is no /no/such": ["--from=/no/such"],
        "as a tarball": ["--from=README"],
        f"cannot read {cut}": ["--from", cut],
        "the root has no git": ["--from", root, "--without=/usr/bin/git"],
        "is not a Linux kernel": ["--from", root, "--kernel=README"],
        "dpkg -x": ["--from", root, "--kernel=src"],
        "cannot be an image's name": ["--name=../x"],
    }
    for says, flags in cases.items():
        said = build(user, image, *flags, status=125).stderr
        assert (says in said, "Fix: " in said) == (True, True), said
    assert listing(user) == before
    assert "no image named other" in user.ag("image", "rm", "--name=other", status=125).stderr


def test_an_image_of_a_later_release_is_left_alone(image, user):
    manifest = write(user.data / "images/default/manifest.json", '{"version": 2}')
    assert "later release" in build(user, image, "--from", tiny(user), status=125).stderr
    assert manifest.read_text() == '{"version": 2}'


@pytest.mark.slow
def test_an_interrupted_build_leaves_nothing(image, user):
    root = tiny(user)
    for number in range(64):
        os.truncate(write(root / f"hole{number}", ""), 1 << 30)
    with user.start("image", "build", "--kernel", image.kernel, "--from", root) as building:
        wait_for(lambda: list(user.data.glob("images/default/root-*")), 120)
        building.kill()
    wait_for(lambda: not list(user.data.glob("images/*")), 120)


def bulk(limit=8 << 20):
    """Large parts of /usr that the tests do not need, to keep the host's image small."""
    needed = ("/usr/lib/x86_64-linux-gnu", "/usr/lib/python3.", "/usr/lib/git-core", "/usr/bin")
    places = [path for top in ("/usr", "/usr/lib") for path in Path(top).iterdir() if path != Path("/usr/lib")]
    rows = (
        line.split()
        for line in subprocess.run(["du", "-sb", *places], capture_output=True, text=True).stdout.splitlines()
    )
    return [f"--without={path}" for size, path in rows if int(size) > limit and not path.startswith(needed)]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_an_image_of_the_hosts_tools(image, user, serve, certificates):
    choose(user, "qemu")
    tool = write(user.home / "tools/bin/tool", "#!/bin/sh\necho first", 0o700)
    write(user.home / "tools/bin/.npmrc", secret())
    key = write(user.home / "tools/bin/key", secret())
    user.add_to_path(tool.parent)
    model = Model(agents.COMMIT)
    server, real = agents.install(user, agents.CLAUDE, serve(model, certificates), certificates)
    build(user, image, *bulk())
    assert {str(tool), str(key), "/usr/bin/git"} <= listing(user).keys()
    assert not any(path.startswith((str(user.repo), str(user.data), f"{tool.parent}/.npmrc")) for path in listing(user))

    assert DONE in user.ag("run", "--name=job", "claude", "-p", "Do the work").stdout
    assert user.git("log", "--format=%s by %an", "main..agentguard/job") == "Do the work by Ada Tester"
    assert {one.headers["x-api-key"] for one in server.requests if one.command == "POST"} == {real}

    # A tool that has changed is the old one, with a notice. One that is new on PATH is copied.
    write(tool, "#!/bin/sh\necho second")
    user.add_to_path(write(user.home / "newer/bin/other", "#!/bin/sh\necho other", 0o755).parent)
    done = user.ag("run", "sh", "-c", "tool; other")
    assert (done.stdout, f"stale, as {tool.parent}" in done.stderr) == ("first\nother\n", True), done.stderr

    user.config(f'credentials.K = {{ hosts = ["a.test"], source = "file:{key}" }}')
    said = user.ag("run", "true", status=125).stderr
    assert f"holds {key}, which this task must not see" in said
    user.sh(user.program + said.partition("Fix: agentguard")[2])
    assert str(key) not in listing(user)
    assert user.inside(f"tool; test ! -e {key}") == "second"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_tarball_boots_with_a_program_that_the_host_lacks_and_no_python(image, user):
    choose(user, "qemu")
    root = shutil.copytree(image.root, user.place / "root", symlinks=True, ignore=shutil.ignore_patterns("*python*"))
    write(root / "usr/bin/only-here", "#!/bin/sh\ncat /etc/os-release; touch work", 0o700)
    (root / "usr/local/bin").mkdir(parents=True)
    (root / "usr/bin/git").rename(root / "usr/local/bin/git")
    user.call("tar", "cf", path := user.place / "root.tar", "-C", root, ".")
    user.config('microvm.image = "mine"')
    build(user, image, "--from", path)
    assert user.ag("run", "--name=t", "only-here").stdout == "ID=test-image\n"
    assert "work" in user.files_on("agentguard/t")
