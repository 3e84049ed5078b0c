"""The bridge's allowlists and framing, without a task."""

import contextlib
import copy
import json
import random
import re

import pytest

from agentguard.acp import from_agent, from_editor, jsonrpc, report, session_store
from agentguard.acp.json_filters import ShapeError
from agentguard.acp.locations import Locations
from agentguard.agents import acp
from agentguard.errors import AgentGuardError
from agentguard.policy.load import load

from support import acp_hostile
from support.user import write

PLACES = Locations("/my repo", "/my repo/src", "/data/open/t", "/link/src")


def passed(update):
    return from_agent.AgentFilter(PLACES, "claude").updates({"update": update})


def test_paths_lead_to_the_vetted_files_or_nowhere(tmp_path):
    assert PLACES.path_for_editor("/my repo/a") == PLACES.path_for_editor("../a") == "/data/open/t/a"
    assert PLACES.uri_for_editor("file:///my%20repo/a%20b#L1:2") == "file:///data/open/t/a%20b#L1:2"
    assert PLACES.uri_for_agent("file:///data/open/t/a") == "file:///my%20repo/a"
    assert PLACES.uri_for_agent("file:///link/src/a") == "file:///my%20repo/src/a"
    for path in ("/my repo2/a", "../../a", "/my repo/.git", "/my repo/a/.GIT/config", "a\0", "a\nb", "", None):
        with pytest.raises(ShapeError):
            PLACES.path_for_editor(path)
    for uri in ("file://host/my repo/a", "file:///my repo/%2e%2e/a", "file:///my repo/%00", "zed://settings"):
        with pytest.raises(ShapeError):
            PLACES.uri_for_editor(uri)
    (tmp_path / "link").symlink_to("/etc")
    with pytest.raises(ShapeError):
        Locations("/r", "/r", str(tmp_path), "/r").path_for_editor("link/profile")


def test_a_tool_call_keeps_its_diff_with_the_vetted_path():
    diff = {"type": "diff", "path": "/my repo/a.rs", "oldText": "vec![]", "newText": "vec![1]"}
    call = acp_hostile.tool_call(kind="new", content=[diff])
    [kept] = passed({**call, "rawInput": {"file_path": "/my repo/a.rs"}})
    assert kept["content"] == [{**diff, "path": "/data/open/t/a.rs"}] and "kind" not in kept
    assert kept["rawInput"] == {"file_path": "/data/open/t/a.rs"}


def streamed(chunks):
    one, shown = from_agent.AgentFilter(PLACES, "claude"), []
    for kind, text in chunks:
        shown += one.updates({"update": {"sessionUpdate": kind, "content": {"type": "text", "text": text}}})
    return "".join(u["content"]["text"] for u in [*shown, *one.flush()] if u["sessionUpdate"] == "agent_message_chunk")


def test_text_is_the_same_however_it_is_cut():
    text = "a != b<<<c!! [x](/my%20repo/a.py:3) ![i](u) <IMG src=u> \x1b]0;é\u202e."
    for size in range(1, 20):
        chunks = [("agent_message_chunk", text[at : at + size]) for at in range(0, len(text), size)]
        assert streamed(chunks) == r"a != b<<<c!! [x](/data/open/t/a.py:3) ! [i](u) < IMG src=u> \x1b]0;é\u202e."


def test_no_stream_makes_an_image():
    rng, pieces = random.Random(1), ["!", "[", "<", "i", "m", "g", "im", "age", "]", "\x1b[0m", ""]
    kinds = ["agent_message_chunk"] * 3 + ["agent_thought_chunk"]
    for _ in range(400):
        chunks = [(rng.choice(kinds), "".join(rng.choices(pieces, k=rng.randint(1, 3)))) for _ in range(12)]
        assert not re.search(r"!\[|<img|<image", streamed(chunks)), chunks


def test_any_value_in_any_place_is_passed_or_refused():
    def places(value):
        for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
            yield value, key
            yield from places(value[key])

    one, deep, tried = from_agent.AgentFilter(PLACES, "claude"), json.loads("[" * 200 + "]" * 200), 0
    for update in copy.deepcopy(acp_hostile.updates("/my repo")):
        for holder, key in list(places(update)):
            old = holder[key]
            for holder[key] in (None, True, -1, 1.5, 10**30, "", "\0", [], {}, [{}], {"type": []}, deep):
                with contextlib.suppress(ShapeError):
                    assert b'"_meta"' not in jsonrpc.encode(params=one.updates({"update": update}))
                    tried += 1
            holder[key] = old
    assert tried > 300


def test_lines_are_bounded_and_bad_ones_refused():
    lines = jsonrpc.LineSplitter(5)
    assert [list(lines.feed(data)) for data in (b"ab", b"c\n\r\n123456", b"7" * 99, b"\nd\n")] == [
        [],
        [b"abc", None],
        [],
        [b"d"],
    ]
    assert jsonrpc.parse(rb'{"params": "\ud83d \ud83d\ude00 \\ud83d"}').params == "\ufffd \U0001f600 \\ud83d"
    for line in (b"[]", b"hello", b'{"id": []}', b'{"params": "\xff"}', b'{"params":' + b"[" * 100_000):
        with pytest.raises(jsonrpc.RpcError):
            jsonrpc.parse(line)


def test_an_agents_error_offers_no_login():
    error = jsonrpc.error_of(from_agent.error({"code": -32000, "message": "No key", "data": acp_hostile.META}, "codex"))
    assert error.keys() == {"code", "message"} and error["code"] == -32603
    assert "codex says: No key" in error["message"] and "agentguard login codex" in error["message"]


def test_a_prompt_is_adapted_to_its_agent_or_refused():
    file = {"type": "resource", "resource": {"uri": "file:///a", "text": "```"}}
    assert from_editor.prompt({"prompt": [file | acp_hostile.META]}, PLACES, {"embeddedContext": True}) == [file]
    assert from_editor.prompt({"prompt": [file]}, PLACES, {})[0]["text"] == "file:///a\n````\n```\n````"
    for block in (acp_hostile.image(), {"type": "audio"}):
        with pytest.raises(jsonrpc.RpcError):
            from_editor.prompt({"prompt": [block]}, PLACES, {})


def test_a_files_name_stays_text_in_a_report():
    text = report.update("[t](u)", ["held: ```\n![a](b)"])["content"]["text"]
    assert text.strip() == "**agentguard:** \\[t](u)\n\n````\nheld: ```\\n! [a](b)\n````"


@pytest.mark.parametrize(("content", "why"), [('{"version": 2}', "later release"), ("{", "agentguard resume t")])
def test_a_stored_session_that_cannot_be_read_says_why(tmp_path, monkeypatch, content, why):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    write(tmp_path / "agentguard/tasks/t.00000000/acp.json", content)
    with pytest.raises(AgentGuardError) as raised:
        session_store.load("t.00000000")
    assert why in raised.value.message + raised.value.fix


def test_each_agents_command(tmp_path):
    env = {"HOME": str(tmp_path), "PATH": str(tmp_path)}

    def command(*argv):
        return acp.command(load(env, None, argv[0], None, {}).policy.agent, list(argv), env)

    for name in ("codex", "codex-acp"):
        write(tmp_path / name, "", 0o755)
    variables = {"INITIAL_AGENT_MODE": "agent-full-access", "CODEX_PATH": str(tmp_path / "codex")}
    assert command("codex") == (["codex-acp"], variables)
    assert command("gemini", "-m", "x")[0] == ["gemini", "--acp", "-m", "x"]
    assert command("opencode", "acp")[0] == command("opencode")[0] == ["opencode", "acp"]
    for argv, why in {
        ("claude",): "not on the editor's PATH",
        ("codex", "-m"): "ignore",
        ("aider",): "no agent.acp",
    }.items():
        with pytest.raises(AgentGuardError, match=why):
            command(*argv)


def test_a_terminal_names_the_conversation_that_began_in_an_editor(tmp_path):
    claude, codex = (load({"HOME": str(tmp_path)}, None, name, None, {}).policy.agent for name in ("claude", "codex"))
    assert acp.in_terminal(claude, ["claude", "--continue"], ["", "1"]) == ["claude", "--resume", "1"]
    assert acp.in_terminal(claude, ["claude", "--continue"], ["1", "2"]) == ["claude", "--continue"]
    assert acp.in_terminal(codex, ["codex", "resume", "--last"], ["1"]) == ["codex", "resume", "--last"]
