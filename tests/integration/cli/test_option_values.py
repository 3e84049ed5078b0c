"""Durations, sizes, empty options and files, as people type and save them."""

import codecs

import pytest

from agentguard import Sandbox, SandboxError

from support import sdk
from support.bus import BusError, own_bus
from support.servers import OTHER
from support.user import write

program, bus = sdk.program, own_bus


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
