"""A project's environments and build output, and the system's data that tools need, in a real jail."""

import json
import os
from pathlib import Path

import pytest

from support.requirements import needs_git
from support.user import need, write

PYTHON = "/usr/bin/python3"


def make_venv(user, path, **files):
    user.call(need(PYTHON), "-m", "venv", "--without-pip", path)
    (packages,) = path.glob("lib/python3*/site-packages")
    for name, text in files.items():
        write(packages / name.replace("_", "."), text)
    return packages


def activate(user, path):
    user.env["VIRTUAL_ENV"] = str(path)
    user.add_to_path(path / "bin")


def test_an_environment_of_any_name_works_and_what_it_needs_beside_the_repository_is_named(user):
    user.commit({".gitignore": "venv\nenv-2\nnode_modules\n", "package.json": "{}"})
    library, package = user.home / "library", user.home / "package"
    write(library / "beside.py", "print('beside')")
    write(package / "index.js", "")
    make_venv(user, user.repo / "venv", own_py="print('own')", beside_pth=f"{library}\n")
    make_venv(user, user.repo / "env-2", other_py="print('other')")
    activate(user, user.repo / "venv")
    (user.repo / "node_modules/@co").mkdir(parents=True)
    (user.repo / "node_modules/@co/package").symlink_to("../../../package")
    script = "python -m own; env-2/bin/python -m other; python -m beside 2>&- || echo missing"

    done = user.ag("run", "--name", "t", "--", "sh", "-ec", script)

    assert done.stdout.split() == ["own", "other", "missing"]
    assert f"--read {library}" in done.stderr
    assert {one["what"] for one in user.show("t")["left_out"]} == {str(library), str(package)}
    assert user.inside(script, "--name", "u", "--read", library, "--read", package).split()[-1] == "beside"
    assert user.show("u")["left_out"] == []
    assert json.loads(user.ag("policy", "explain", "--json", "./env-2/bin").stdout)["action"] == "private"
    user.config("filesystem.environments = false")
    assert user.inside("ls -d venv env-2 node_modules 2>&- || :") == "node_modules"


def test_an_environment_elsewhere_is_the_tasks_own_copy_and_outlasts_a_resume(user):
    packages = make_venv(user, place := user.home / "envs/a", own_py="print('own')")
    write(place / "pip.conf", "password")
    write(place / "thesis.txt", "not part of it")
    activate(user, place)
    script = f"python -Bm own; echo 'print(1)' >{packages}/added.py; rm {packages}/own.py; ls {place}"
    assert user.inside(script, "--name", "t").split() == ["own", "bin", "include", "lib", "lib64", "pyvenv.cfg"]
    assert os.listdir(packages) == ["own.py"]
    assert user.ag("resume", "t", "--", "ls", packages).stdout.split() == ["added.py"]


@needs_git(32)
def test_uv_builds_the_project_again_only_if_its_manifest_differs(user):
    user.add_to_path(Path(need("uv")).parent)
    manifest = '[project]\nname = "own"\nversion = "1"\n'
    manifest += '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'
    user.commit({"pyproject.toml": manifest, "src/own/__init__.py": "", ".gitignore": "uv.lock\n"})
    sync = f"uv sync --offline --python {PYTHON} 2>&1"
    assert "+ own" in user.sh(sync)
    assert "+ own" not in (output := user.inside(sync))
    assert "~ own" not in output
    write(user.repo / "pyproject.toml", manifest + "# not committed\n")
    user.sh(sync)
    assert "~ own" in user.inside(sync)


def test_carried_output_is_fresh_only_where_its_sources_are_the_same(user):
    rules = "all: out/a out/b out/c\nout/%: %\n\t@mkdir -p out; cp $< $@; echo $@\n"
    user.commit({".gitignore": "out\n", "Makefile": rules, "a": "1", "b": "1", "c": "1"})
    write(user.repo / "b", "2")  # uncommitted, and of the same size
    user.sh("git update-index --assume-unchanged c; printf 2 >c; touch -d '1 hour ago' a b c; git status; make")
    script = "make; cat out/a out/b out/c; git status --short"
    assert user.inside(script, "--carry", "out").split() == ["out/b", "out/c", "111"]


def test_the_loopback_interface_and_the_terminals_description_are_there(user):
    write(user.home / ".terminfo/x/xterm-own", "in HOME\n")
    write(user.home / "kitty/terminfo/x/xterm-kitty", "in TERMINFO\n")
    write(user.home / "kitty/terminfo/notes", "")
    user.env["TERMINFO"] = str(user.home / "kitty/terminfo")
    ask = "fcntl.ioctl(socket.socket(), 0x8921, struct.pack('40s', b'lo'))"  # SIOCGIFMTU
    interface = f"import fcntl, socket, struct; print(*struct.unpack_from('i', {ask}, 16))"
    script = f'cat /sys/class/net/lo/mtu; {PYTHON} -c "{interface}"; ls /sys/class/*;'
    script += "cat ~/.terminfo/x/* $TERMINFO/x/*; ls $TERMINFO"
    assert user.inside(script).splitlines() == ["65536", "65536", "lo", "in HOME", "in TERMINFO", "x"]
    assert user.inside("ls /sys/class", "--read", "/sys/class").split() == sorted(os.listdir("/sys/class"))


@pytest.mark.slow
def test_debians_pg_virtualenv_runs_a_server(user):
    need("pg_virtualenv")
    assert "\n42\n" in user.inside("pg_virtualenv psql -Atc 'select 6 * 7'")
