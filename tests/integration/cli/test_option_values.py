"""Durations, sizes, empty options and files, as people type and save them."""

import argparse
import codecs

import pytest

from agentguard import Sandbox, SandboxError
from agentguard.cli import parser
from agentguard.errors import AgentGuardError
from agentguard.policy import values

from support import sdk
from support.bus import BusError, own_bus
from support.servers import OTHER
from support.user import write

program, bus = sdk.program, own_bus


def test_durations():
    same = ["5400", "90m", "1h30m", "1h 30m", "1H30M", "1.5h", " 90 min ", "1 hour and 30 minutes", "1:30:00", "30m1h"]
    assert {text: values.seconds(text) for text in same} == dict.fromkeys(same, 5400)
    assert list(map(values.seconds, ["500ms", ".5s", "1w1d", "2 days, 1 sec"])) == [0.5, 0.5, 8 * 86400, 172801]


@pytest.mark.parametrize("text", ["", "0", "0h0m", "-5m", "1:30", "1h30", "1,5h", "1h1h", "1 month", "1e3", "inf", "m"])
def test_a_duration_that_would_be_a_guess_is_refused(text):
    with pytest.raises(ValueError, match="such as 90s"):
        values.seconds(text)


def test_sizes():
    same = ["512M", "512m", "512 MB", "512Mi", "512MiB", ".5G", "0.5 gb", " 512 megabytes ", "536870912B", "524288k"]
    assert {text: values.size(text) for text in same} == dict.fromkeys(same, 512 << 20)
    assert [values.share(text, 1000) for text in ("50 %", "12.5%", "100%")] == [500, 125, 1000]
    for text in ("512", "1,5G", "1,024M", "2 bits", "G", "-1G", "0%", "101%"):
        with pytest.raises(ValueError, match="write a"):
            values.share(text, 1000)


def limits(task):
    return [task["limits"][name]["value"] for name in ("timeout", "memory")]


def test_flags_the_config_the_sdk_and_the_bus_read_them_alike(user, program, bus):
    wanted = [5400, 1 << 30]
    user.background("echo ready; sleep 600", "--timeout", "1h30m", "--memory", "1Gi")
    assert limits(user.show("t")) == wanted
    user.ag("exec", "t", "--timeout", "0m 100ms", "--", "sleep", "600", status=124)
    with Sandbox(timeout="1h 30m", memory=1 << 30) as box:
        assert limits(user.show(box.name)) == wanted
        assert box.exec("sleep 600", timeout="100ms").timed_out
    client = bus.client()
    for name, options in (("words", {"timeout": "90 min", "memory": "1 GiB"}), ("numbers", {"timeout": 5400})):
        client.StartTask(user.repo, ["true"], {"name": name, "memory": 1 << 30, **options})
        assert limits(user.wait(name)) == wanted
    with pytest.raises(BusError, match="is empty"):
        client.StartTask(user.repo, ["true"], {"from": ""})
    user.config('limits = { timeout = "1 hour 30 minutes", memory = "1024 Mi" }')
    assert limits(user.task("true", name="config")) == wanted


@pytest.mark.parametrize("value", ["", " \t"])
def test_every_option_of_every_command_refuses_an_empty_value(value):
    tried = 0
    for command in parser.summaries():
        for action in parser.parser_of(command)._actions:
            if action.option_strings and action.nargs not in (0, argparse.REMAINDER):
                flag = action.option_strings[-1]
                for words in ([f"{flag}={value}"], [flag, value]):
                    with pytest.raises(AgentGuardError, match=f"argument [-\\w/]*{flag}: "):
                        parser.parse([command, *words])
                    tried += 1
    assert tried > 50


def test_an_empty_value_starts_nothing_and_does_not_mean_every_task(user, program):
    for line in (["run", "--from=", "true"], ["run", "--profile", "", "true"], ["audit", "verify", ""], ["alerts", ""]):
        assert "it is empty" in user.ag(*line, status=125).stderr
    for option in ("start", "profile"):
        with pytest.raises(SandboxError, match="is empty"):
            Sandbox(user.repo, **{option: ""})
    assert user.tasks() == []
    assert user.ag("run", "--", "printf", "<%s>", "", " ").stdout == "<>< >"


SAVED = {
    "a BOM": lambda text: codecs.BOM_UTF8 + text,
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "blank lines": lambda text: b"\n" + text.replace(b"\n", b"\n \r\n") + b"\n",
    "no last line end": lambda text: text.rstrip(),
    "all of them": lambda text: codecs.BOM_UTF8 + b"\r\n" + text.replace(b"\n", b" \r\n\r\n").rstrip(),
}


def test_a_recording_replays_as_editors_save_it(user, network):
    server, path = network(), user.home / "run.jsonl"
    fetch = ("curl", "-fsS", f"https://{OTHER}/")
    said = user.ag("run", "--record", path, *fetch).stdout
    server.close()
    recorded = path.read_bytes()
    for how, save in SAVED.items():
        write(path, save(recorded))
        done = user.ag("run", "--replay", path, *fetch)
        assert (done.stdout, "cut" in done.stderr) == (said, False), how
    write(path, recorded.decode().encode("utf-16"))
    assert "Save it as UTF-8" in user.ag("run", "--replay", path, *fetch, status=125).stderr
    write(path, b"\n" + recorded.replace(b"\n", b"\n\nnonsense\n", 1))
    assert "line 4 of" in user.ag("run", "--replay", path, *fetch, status=125).stderr
