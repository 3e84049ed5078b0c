"""The order of a race's attempts, and which changes count as changes to the tests."""

import random

from agentguard import ChangedFile, TaskInfo
from agentguard.orchestration.changed_tests import changed_tests
from agentguard.orchestration.race import Attempt, race_of

TESTS = [
    *("tests/data.json", "a/test_x.py", "x_test.go", "src/x.spec.ts", "src/x.test.js", "spec/x.rb", "test.sh"),
    *(
        "a/__tests__/x.js",
        "src/FooTest.java",
        "App.Tests/Foo.cs",
        "tests.py",
        "ci/run",
        "go",
        "Makefile",
        "check_all.py",
        "a/x.snap",
    ),
]
OTHERS = ["latest.py", "contest/x.py", "src/attestation.go", "SPEC.md", "inspect.c", "verify", "src/Latest.java"]


def test_an_edited_test_counts_and_a_new_one_does_not_unless_it_is_a_runners_setting():
    paths, check = (
        [*TESTS, *OTHERS, "a/conftest.py", "jest.config.js"],
        "make && A=1 sh -e './ci/run' | grep x latest.py; ./go; python3 check_all.py inspect.c",
    )
    assert changed_tests([ChangedFile(path, 1, 0, False) for path in paths], check) == [*TESTS, *paths[-2:]]
    assert changed_tests([ChangedFile(path, 1, 0, True) for path in paths], check) == paths[-2:]


def attempt(number, passed=True, path="a.py", **fields):
    check = None if passed is None else {"passed": passed, "commit": "tip", "command": "make"}
    record = {"name": f"r-{number}", "state": "finished", "ended_by": "exit", "exit_code": 0, "tip": "tip", "cost": 1}
    record |= {"files_changed": 1, "insertions": 5, "deletions": 0, "held_count": 0, "flagged_count": 0, "check": check}
    return Attempt(TaskInfo.of(record | fields), [ChangedFile(path, 1, 0, False)])


def test_each_criterion_outranks_the_next():
    ordered = [
        attempt(12, cost=0.5),
        attempt(11),
        attempt(10, cost=None),
        attempt(9, insertions=6, cost=0),
        attempt(8, held_count=1, insertions=1),
        attempt(7, exit_code=1),
        attempt(6, path="tests/a.py", insertions=1),
        attempt(5, files_changed=1001),
        attempt(4, tip="moved", insertions=1),
        attempt(3, passed=None),
        attempt(2, passed=False),
        attempt(1, passed=None, files_changed=0, insertions=0),
    ]
    assert sorted(random.Random(1).sample(ordered, len(ordered)), key=Attempt.sort_key) == ordered
    assert [one.can_win for one in ordered[-5:]] == [True, False, True, False, False]


def test_only_a_numbered_task_of_its_own_group_is_an_attempt():
    pairs = [("a-b-2", "a-b"), ("a-2", None), ("a-api", "a"), ("a-api-2", "a"), ("a", "a")]
    assert [race_of(*pair) for pair in pairs] == ["a-b", None, None, None, None]
