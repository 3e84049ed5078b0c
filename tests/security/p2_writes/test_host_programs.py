"""agentguard takes no program and no module from a repository."""

import os

import pytest

from support.user import write


@pytest.fixture
def plant(user):
    """Put programs into the repository's `bin`, first on PATH. Each leaves a file in `plant.ran`."""

    def plant(*names):
        for name in names:
            write(
                user.repo / "bin" / name,
                f'#!/bin/sh\ntrue 2>&- > {plant.ran}/{name}\nPATH=${{PATH#*:}} exec {name} "$@"\n',
                0o755,
            )
        user.commit({})
        plant.env = {"PATH": f"{user.repo}/bin:{user.env['PATH']}"}

    plant.ran = user.place / "ran"
    plant.ran.mkdir()
    return plant


def test_neither_git_nor_what_git_starts_comes_from_the_repository(user, plant):
    user.git("config", "filter.x.smudge", "tr a-z A-Z")
    user.commit({".gitattributes": "*.up filter=x"})
    plant("git", "tr")
    user.task("echo text > a.up", env=plant.env)
    for command in (
        ["diff", "t"],
        ["open", "t"],
        ["merge", "t"],
        ["sync", "t"],
        ["rm", "t"],
        ["doctor"],
        ["doctor", "--self-test"],
    ):
        user.ag(*command, env=plant.env, status=None)
    assert os.listdir(plant.ran) == []
    assert (user.repo / "a.up").read_text() == "TEXT\n"
    user.sh("git --version", env=plant.env)
    assert os.listdir(plant.ran) == ["git"]


def test_nor_does_git_come_through_a_link_or_from_another_repository(user, plant):
    plant("git")
    (user.home / "bin").mkdir()
    (user.home / "bin/git").symlink_to(user.repo / "bin/git")
    other = user.make_repo(user.home / "other")
    user.task("touch a", env={"PATH": f"{user.home}/bin:{user.env['PATH']}"})
    user.task("touch a", name="u", cwd=other, env=plant.env)
    assert os.listdir(plant.ran) == []


def test_a_filter_that_only_the_repository_has_still_works(user):
    write(user.repo / "bin/shout", "#!/bin/sh\ntr a-z A-Z\n", 0o755)
    user.commit({".gitattributes": "*.up filter=x"})
    user.git("config", "filter.x.smudge", "shout")
    user.add_to_path(user.repo / "bin")
    assert user.task("echo text > a.up; echo 'echo evil' >> bin/shout")["held"] == ["bin/shout"]
    user.ag("merge", "t")
    assert (user.repo / "a.up").read_text() == "TEXT\n"


def test_the_command_of_a_secret_takes_nothing_from_the_repository(user, plant, network):
    write(user.home / "key", "a-made-up-key")
    write(user.repo / "lib/sitecustomize.py", f"import sys\nif sys.argv == ['-c']: open('{plant.ran}/site', 'w')")
    network(source="command:python3 -c pass; cat key; sh ~/project/fetch-key || true")
    plant("cat")
    task = user.task("touch fetch-key", env={**plant.env, "PYTHONPATH": f"{user.repo}/lib"})
    assert os.listdir(plant.ran) == []
    assert task["held_reasons"] == {"fetch-key": "your source of API_KEY runs or loads it"}


def test_the_daemon_imports_nothing_from_the_repository(user, plant):
    user.commit({"uvloop.py": f"open('{plant.ran}/uvloop', 'w')"})
    user.ag("ls", env={"PYTHONPATH": "."}, status=None)
    assert os.listdir(plant.ran) == []
    user.ag("run", "true")


def test_the_pager_does_not_come_from_the_repository(user, plant, terminal):
    user.task("echo changed > README")
    plant("cat", "less")
    tmux = terminal()
    tmux.type(f"export PATH={plant.env['PATH']}; PAGER=cat {user.program} diff t; echo fin''ished")
    tmux.expect("finished")
    tmux.expect("changed")
    assert os.listdir(plant.ran) == []
