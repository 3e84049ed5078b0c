"""A damaged or missing state.db keeps no daemon from starting, and orphans no task."""

import contextlib
import json
import random
import shutil
import sqlite3

import pytest

from support import releases
from support.runners import kill_all
from support.user import write

PAGE = 4096


def sql(user, statement, *values):
    with contextlib.closing(sqlite3.connect(user.data / "state.db", isolation_level=None)) as database:
        return database.execute(statement, values).fetchall()


def overwrite_page(user, number):
    with open(user.data / "state.db", "r+b") as file:
        file.seek((number - 1) * PAGE)
        file.write(b"\xa5" * PAGE)


def root_page(user, name):
    return sql(user, "SELECT rootpage FROM sqlite_master WHERE name = ?", name)[0][0]


def without_copies(user):
    """Leave the directories as a release that kept no copy of a record did."""
    for path in user.data.glob("tasks/*/*.json"):
        path.unlink()


def state_checks(user):
    checks = json.loads(user.ag("doctor", "--json").stdout)["checks"]
    return " ".join(check["detail"] for check in checks if check["name"] == "state")


DAMAGE = {
    "a record": lambda user: sql(user, "UPDATE tasks SET record = substr(record, 9) WHERE name = 'a'"),
    "a policy": lambda user: sql(user, "UPDATE tasks SET frozen = CAST(x'7bff' AS TEXT) WHERE name = 'a'"),
    "the table's root page": lambda user: overwrite_page(user, root_page(user, "tasks")),
    "an index": lambda user: overwrite_page(user, root_page(user, "sqlite_autoindex_tasks_1")),
    "the audit table": lambda user: overwrite_page(user, root_page(user, "audit")),
    "the header": lambda user: overwrite_page(user, 1),
    "cut short": lambda user: write(user.data / "state.db", (user.data / "state.db").read_bytes()[: -PAGE - 99]),
    "a dropped table": lambda user: sql(user, "DROP TABLE tasks"),
    "emptied": lambda user: write(user.data / "state.db", b""),
    "deleted": lambda user: (user.data / "state.db").unlink(),
}
SAME = ("state", "exit_code", "command", "base", "branch", "tip", "held", "files_changed")


@pytest.mark.parametrize("copies", [True, False], ids=["with copies", "of an earlier release"])
@pytest.mark.slow
def test_every_task_opens_whatever_happens_to_the_database(user, copies):
    before = {name: user.task(f"echo {name} > {name}; echo x > .envrc", name=name) for name in "ab"}
    user.ag("daemon", "stop")
    sound = (user.data / "state.db").read_bytes()
    for what, damage in DAMAGE.items():
        write(user.data / "state.db", sound)
        damage(user)
        if not copies:
            without_copies(user)
        assert sorted(task["name"] for task in user.tasks()) == ["a", "b"], what
        for name, task in before.items():
            found = user.wait(name)
            assert [found[key] for key in SAME] == [task[key] for key in SAME], (what, found["error"])
        kept = list(user.data.glob("state.db.damaged-*"))
        assert len(kept) == (what not in ("emptied", "deleted")), what
        if what in ("the header", "deleted"):
            said = state_checks(user)
            assert "state.db was rebuilt" in said and "a was recovered" in said
            assert all(str(path) in said and path.read_bytes()[PAGE:] == sound[PAGE:] for path in kept)
        user.ag("daemon", "stop")
        for path in kept:
            path.unlink()
    assert "held .envrc" in user.ag("rm", "a", status=125).stderr
    user.ag("resume", "a", "--", "sh", "-c", "echo more >> a")
    user.ag("release", "a", ".envrc", "--yes")
    user.ag("merge", "a")
    assert [(user.repo / name).read_text() for name in ("a", ".envrc")] == ["a\nmore\n", "x\n"]
    user.ag("audit", "verify")
    assert user.audit("a")[0]["event"] == "start"


@pytest.mark.parametrize("copies", [True, False], ids=["with copies", "of an earlier release"])
@pytest.mark.sample(1)
def test_unexported_work_is_recovered_under_the_tasks_own_policy(user, copies):
    user.config('filesystem.protect = ["deploy"]')
    user.background("echo work > work; echo x > deploy; echo ready; sleep 600", "--memory=700M")
    kill_all(user, "t")
    user.config("")
    (user.data / "state.db").rename(user.place / "moved.db")
    if not copies:
        without_copies(user)
    task = user.wait("t")
    assert (task["held"], user.git("show", "agentguard/t:work")) == (["deploy"], "work")
    user.ag("resume", "t", "--", "true")
    assert user.show("t")["limits"]["memory"]["value"] == 700 << 20


@releases.each_release
def test_the_tasks_of_a_release_come_back_without_its_database(place, release):
    def summaries(user):
        keys = {*SAME, "from_edits", "commits", "profile"} - {"command"}  # it gets its first one back
        tasks = (user.wait(task["name"]) for task in user.tasks())
        return {(task["name"], key): task[key] for task in tasks for key in keys}

    found = []
    for is_lost in (False, True):
        (own := place / str(is_lost)).mkdir()
        with releases.user_at_location(own, release / "home.tar.xz") as user:
            for path in user.data.glob("state.db*") if is_lost else ():
                path.unlink()
            found.append(summaries(user))
    for summary in found:
        del summary["crashed", "tip"]  # its uncommitted work is committed only now, with the present time
    assert found[0] and found[1].keys() == found[0].keys()
    assert [(key, value, found[1][key]) for key, value in found[0].items() if value != found[1][key]] == []


@pytest.mark.slow
def test_a_recovered_task_leaves_the_users_commits_on_its_branch(user):
    write(user.repo / "README", "edited\n")
    user.task("echo one > one", "--dirty")
    opened = user.ag("open", "t").stdout.strip()
    user.sh("echo mine > mine; git add mine; git commit -qm mine", cwd=opened)
    user.ag("resume", "t", "--", "touch", "two")
    tip = user.git("rev-parse", "agentguard/t")
    user.ag("daemon", "stop")
    without_copies(user)
    (user.data / "state.db").unlink()
    task = user.wait("t")
    assert (task["state"], task["from_edits"], user.git("rev-parse", "agentguard/t")) == ("finished", True, tip)
    assert {"one", "two", "mine"} <= user.files_on(tip)


@pytest.mark.slow
def test_an_older_database_neither_deletes_nor_hides_later_work(user):
    user.task("echo one > one", name="old")
    user.ag("daemon", "stop")
    backup = shutil.copy(user.data / "state.db", user.place)
    user.ag("resume", "old", "--", "sh", "-c", "echo x > .envrc")
    user.task("echo x > .envrc", name="new")
    user.ag("daemon", "stop")
    shutil.copy(backup, user.data / "state.db")
    assert {task["name"]: task["held"] for task in user.tasks()} == {"old": [".envrc"], "new": [".envrc"]}
    user.ag("daemon", "stop")
    # As when the end of the journal is lost.
    sql(user, "UPDATE tasks SET record = json_set(record, '$.state', 'starting') WHERE name = 'new'")
    without_copies(user)
    assert user.wait("new")["held"] == [".envrc"]


@pytest.mark.slow
def test_a_task_whose_name_was_taken_gets_another_and_one_without_any_record_is_named(user):
    first, nameless = user.task("echo first > f"), user.task("echo only > .envrc", name="u")
    user.ag("daemon", "stop")
    user.git("branch", "-D", "agentguard/t")
    shutil.move(first["directory"], user.place / "moved")
    without_copies(user)
    shutil.rmtree(user.data / "audit")
    (user.data / "state.db").unlink()
    user.task("echo second > f")
    user.ag("daemon", "stop")
    shutil.move(user.place / "moved", first["directory"])
    (renamed,) = {task["name"] for task in user.tasks()} - {"t"}
    user.wait(renamed)
    assert [user.git("show", f"agentguard/{name}:f") for name in (renamed, "t")] == ["first", "second"]
    user.ag("gc")
    assert f"{nameless['directory']} belongs to no known task" in state_checks(user)
    assert user.sh(f"cat {nameless['directory']}/sandbox/worktree/.envrc") == "only"


@pytest.mark.parametrize("how", ["cut short", "overwritten"])
@pytest.mark.slow
def test_no_other_stored_file_keeps_the_daemon_or_a_new_task_from_starting(user, how):
    user.task("echo work > work; echo said")
    user.ag("checkpoints", "t", "--take")
    user.ag("daemon", "stop")
    files = [path for path in user.data.rglob("*") if path.is_file() and "sandbox" not in path.parts]
    for path in (path for path in files if path.name not in ("state.db", "daemon.log")):
        content = path.read_bytes()
        path.unlink()
        write(path, content[: len(content) // 2] if how == "cut short" else random.Random(1).randbytes(len(content)))
    assert user.show("t")["files_changed"] == 1
    assert user.task("echo new > new", name="new")["files_changed"] == 1
    for command in ("logs t", "checkpoints t", "diff t", "audit show t", "audit verify", "gc", "resume t -- true"):
        said = user.ag(*command.split(), status=None).stderr
        assert "Traceback" not in said and "internal error" not in said, (command, said)
    user.ag("rm", "--force", "t")


@pytest.mark.slow
def test_no_damaged_byte_makes_opening_fail_and_the_sound_rows_stay(user):
    from agentguard.daemon.state.database import Database
    from agentguard.daemon.state.events import Events

    user.task("true")
    user.ag("daemon", "stop")
    for name in "abcdefgh":
        sql(user, "INSERT INTO tasks SELECT ?1, json_set(record, '$.name', ?1), frozen FROM tasks LIMIT 1", name)
    sound, chance = (user.data / "state.db").read_bytes(), random.Random(0)
    survivors = []
    for number in range(2, len(sound) // PAGE + 1):
        for size in (1, PAGE):
            start = (number - 1) * PAGE + (chance.randrange(12) if size == 1 else 0)
            write(user.data / "state.db", sound[:start] + chance.randbytes(size) + sound[start + size :])
            with contextlib.closing(Database(str(user.data), Events())) as database:
                whole = [task for task in database.all() if database.frozen(task) and database.find(task.name)]
            survivors.append(len(whole))
    # Only the table's root page leads to every row, and most pages hold a part of one.
    assert survivors.count(0) <= 2 and sorted(survivors)[len(survivors) // 4] >= 8 > min(survivors)
