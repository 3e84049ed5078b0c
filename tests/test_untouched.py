"""An export may do without git only if nothing at all was changed."""

import os
import time

import pytest

from agentguard.guest import untouched

from support.user import wait_for, write

MAPPED = "import mmap; f = open('README', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[:1] = m[:1].upper()"
CHANGES = {
    "the same size and times": "cp -p src/app.py ~; echo \"print('ppa')\" > src/app.py; touch -r ~/app.py src/app.py",
    "through a mapping": f'python3 -c "{MAPPED}"',
    "a mode": "chmod +x src/app.py",
    "a removal": "rm src/app.py",
    "a rename": "mv README READ",
    "only a commit": "git commit -q --allow-empty -m one",
}


def test_each_kind_of_change_comes_out(user):
    assert user.task("cat README; git log", name="none")["branch"] is None
    commits = {name: user.task(script, name=f"t{n}")["commits"] for n, (name, script) in enumerate(CHANGES.items())}
    assert commits == dict.fromkeys(CHANGES, 1)


@pytest.fixture
def mark(place, monkeypatch):
    monkeypatch.setattr(untouched, "has_exact_times", lambda _: True)
    newest = write(place / "tree/folder/file", "").stat().st_ctime_ns
    wait_for(lambda: write(place / "clock", "").stat().st_ctime_ns > newest)
    mark = untouched.Mark()
    assert not mark.holds(f"{place}/tree")
    # It errs towards git if it loses the processor between two readings of the clock.
    wait_for(lambda: mark.set(f"{place}/tree", str(place)) or mark.holds(f"{place}/tree"))
    return mark


def test_it_says_nothing_once_the_clock_has_been_set(place, mark, monkeypatch):
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() - 10**9)
    assert not mark.holds(f"{place}/tree")


def test_it_notices_a_change_deep_inside(place, mark):
    os.utime(place / "tree/folder/file", (1, 1))
    assert not mark.holds(f"{place}/tree")


def test_it_is_not_believed_on_a_file_system_in_memory():
    assert not untouched.has_exact_times("/dev/shm")
