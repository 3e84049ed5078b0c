"""A plan's file, a coordinator's draft, and the stored record."""

import os

import msgspec
import pytest

from agentguard.errors import AgentGuardError
from agentguard.orchestration import plan_draft, plan_file, plan_view
from agentguard.orchestration.plan_record import PlanRecord, PlanStore, StepRecord

STEP = '[[steps]]\nname = "a"\nprompt = "Go."\n'


def steps(**after):
    return "".join(f'[[steps]]\nname = "{name}"\ncommand = "true"\nafter = {list(on)}\n' for name, on in after.items())


FAULTS = {
    steps(a="c", b="a", c="b"): "a cycle: a after c after b after a",
    steps(a="a"): "a cycle: a after a",
    steps(schema="", api=["shema"]): "step api is after 'shema', which is no step. Did you mean schema?",
    steps(a=[""]): "is after '', which is no step",
    STEP + "acept = 'x'": "step a: there is no key 'acept'. Did you mean accept?",
    STEP + "allow = ['evil.test']": "no key 'allow'",
    STEP + "[network]\nallow = ['evil.test']": "no key 'network'",
    STEP + "profile = 'wide'": "no key 'profile'",
    STEP + "agent = 'claude --add-dir /'": "not an agent's name",
    STEP + "agent = './claude'": "not an agent's name",
    STEP + "command = 'true'": "both a prompt and a command",
    STEP + "after = 'b'": "after is no list of names",
    STEP + "after = [1]": "after is no list of names",
    STEP + "check = ['make']": "check is not a string",
    STEP + "check = ' '": "check is empty",
    STEP + 'check = "a\\u0000"': "has a NUL",
    STEP + f"accept = '{'é' * 4001}'": "accept is over 8000 bytes",
    STEP * 2: "two steps are named a",
    STEP * 101: "101 steps",
    STEP.replace('"a"', '"../a"'): "step 1: '../a' cannot be its name",
    STEP.replace('"a"', '"a.2"'): "cannot be its name",
    "[[steps]]\nprompt = 'Go.'": "step 1: it has no name",
    "[[steps]]\nname = 'a'": "neither a prompt nor a command",
    "[steps]\nname = 'a'": "it has no steps",
    "": "it has no steps",
    "version = 2\n" + STEP: "it has version 2",
    "version = true\n" + STEP: "it has version True",
    "steps = [": "not valid TOML",
    "steps = " + "[" * 5000: "not valid TOML",
}


@pytest.mark.parametrize(("text", "fault"), FAULTS.items(), ids=FAULTS.values())
def test_a_fault_is_named(text, fault):
    with pytest.raises(plan_file.PlanFileError) as raised:
        plan_file.parse(text)
    assert fault in f"{raised.value.message} {raised.value.fix}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_gives_the_same_plan(tmp_path, encoding):
    text = f'# mine\nspec = """\none\ntwo\n"""\n{STEP}'
    (path := tmp_path / "p.toml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert plan_file.read(str(path)) == plan_file.parse(text)


@pytest.mark.parametrize(
    ("content", "fault"), [(b"#\n\xff", "line 2 is not UTF-8"), (b"#" * 2**21, "larger than")], ids=[1, 2]
)
def test_a_file_that_is_no_plan_is_refused(tmp_path, content, fault):
    (path := tmp_path / "p.toml").write_bytes(content)
    with pytest.raises(AgentGuardError, match=fault):
        plan_file.read(str(path))


def test_a_name_is_made_of_any_file_or_goal():
    assert plan_file.name_of_file("../a b/pages.plan.toml") == "pages"
    for text in ("", "_", "日本", "x" * 99, "-a.lock", "add a cursor to the list of all users, and document it"):
        assert plan_file.check_name(plan_file.name_from(text))


@pytest.mark.parametrize(
    "text", ['a """ b\n\'\'\'"', "c:\\dir\\\nnext\\", '"\n[network]\nallow = ["*"]\n"""""', "\ttab"]
)
def test_a_drafts_text_stays_text_when_it_is_written(text):
    plan = plan_file.Plan(spec=text, steps=(plan_file.Step("a", prompt=text, after=()),))
    again = plan_file.parse(plan_draft.as_toml(plan))
    assert (again.spec.strip(), again.steps[0].prompt.strip()) == (text.strip(), text.strip())


@pytest.mark.parametrize("text", [f'agent = "codex"\n{STEP}', f'verifier = "codex"\n{STEP}', f'{STEP}agent = "codex"'])
def test_a_draft_may_name_only_its_own_agent(text):
    assert plan_draft.admit(text, "codex").agent == "codex"
    with pytest.raises(plan_file.PlanFileError, match="names the agent codex"):
        plan_draft.admit(text, "claude")


def test_a_record_is_read_back_and_described_and_a_newer_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "XDG_DATA_HOME", str(tmp_path))
    plan, store = plan_file.parse(steps(d="c", c="ab", a="", b="")), PlanStore("p")
    own = {"a": StepRecord("done", ("p-a",), costs={"p-a": 1.0, "p-a.v1": 0.5}), "b": StepRecord("failed", ("p-b",))}
    record = PlanRecord(name="p", directory="/", file="p.toml", plan=plan, steps=own)
    with store.locked():
        store.save(record)
        assert store.is_running()
    assert store.load() == record

    shown = plan_view.describe(store, record, {"p-a": {"group": "other", "cost": 9}, "p-b": {"group": "p", "cost": 2}})

    rows = [(plan_view.label(step), step["state"], step["cost"]) for step in shown["steps"]]
    assert rows == [("✓ a", "done", 1.5), ("✗ b", "failed", 2), ("  · c", "blocked", 0), ("    · d", "blocked", 0)]
    assert plan_view.heading(shown) == "p: failed, 1 of 4 steps, $3.50"
    store.save(msgspec.structs.replace(record, version=2))
    with pytest.raises(AgentGuardError, match="has format 2"):
        store.load()
