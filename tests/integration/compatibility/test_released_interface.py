"""Each release's commands, JSON, config keys, D-Bus members, MCP tools and SDK still hold. Additions are free."""

import tomllib

import pytest

from support import interface, transcript
from support.bus import own_bus  # noqa: F401  a fixture
from support.interface import differences
from support.releases import each_release, load, read_config
from support.user import wait_for


@each_release
def test_every_command_and_flag_is_there(user, release):
    assert differences(load(release, "interface")["commands"], interface.commands(user)) == []


@each_release
def test_every_exit_status_and_json_key_is_the_same(user, release):
    assert transcript.differences_from(load(release, "commands"), transcript.record(user)) == []


@each_release
def test_the_image_commands_answer_the_same(image, user, release):
    now = transcript.record_images(user, image.kernel)
    assert transcript.differences_from(load(release, "image-commands"), now) == []


@each_release
def test_the_json_of_every_command_that_takes_the_flag_is_recorded(release):
    commands = load(release, "interface")["commands"]
    recorded = {line.split()[0] for name in ("commands", "image-commands") for line in load(release, name)["json"]}
    assert recorded == {name for name, flags in commands.items() if "--json" in flags}


@each_release
def test_every_config_key_has_its_types_and_default(release):
    assert differences(load(release, "interface")["config"], interface.config_keys()) == []


def has_key(value, names):
    if isinstance(value, list) and names:
        return any(has_key(one, names) for one in value)
    return not names or any(has_key(one, names[1:]) for name, one in value.items() if names[0] in (name, "*"))


@each_release
def test_a_config_with_every_key_is_read_the_same(user, release):
    config = tomllib.loads((release / "config.toml").read_text())
    assert [key for key in load(release, "interface")["config"] if not has_key(config, key.split("."))] == []
    assert differences(load(release, "config"), read_config(user, release)) == []


@each_release
@pytest.mark.usefixtures("own_bus")
def test_every_dbus_member_has_its_signature(user, release):
    user.tasks()
    assert differences(load(release, "interface")["dbus"], wait_for(lambda: interface.dbus_members(user))) == []


@each_release
def test_every_mcp_tool_has_its_arguments_and_results(user, release):
    assert differences(load(release, "interface")["mcp"], interface.mcp_tools(user)) == []


@each_release
def test_the_sdk_has_its_signatures(release):
    assert differences(load(release, "interface")["sdk"], interface.sdk()) == []


@pytest.mark.parametrize(
    ("now", "found"),
    [
        ({"run": {"words": ["b", "a", "c"], "default": 1, "new": 2}, "new": {}}, []),
        ({}, ["/run is gone"]),
        ({"run": {"words": ["a"], "default": 1}}, ["/run/words has lost 'b'"]),
        ({"run": {"words": ["a", "b"], "default": True}}, ["/run/default was 1 and is True"]),
    ],
)
def test_an_addition_passes_and_a_removal_or_a_change_does_not(now, found):
    assert differences({"run": {"words": ["a", "b"], "default": 1}}, now) == found


@pytest.mark.parametrize(
    ("now", "found"),
    [
        ({"tip": "abc", "notices": [], "ports": [{"port": 1, "new": 2}], "new": 3}, []),
        ({"notices": [], "ports": [{"port": 1}]}, ["ls: .tip is gone"]),
        ({"tip": None, "notices": [], "ports": [{"port": "1"}]}, ["ls: .ports[].port was number and is string"]),
        ({"tip": None, "notices": [], "ports": [{"port": None}]}, ["ls: .ports[].port was number and is null"]),
        ({"tip": None, "notices": [{}], "ports": [{"port": 1}]}, ["ls: .notices[] was string and is object"]),
    ],
)
def test_json_may_gain_keys_but_not_lose_one_or_change_its_type(now, found):
    released, now = (
        {"statuses": {}, "json": {"ls": transcript.json_types(value)}}
        for value in ({"tip": None, "notices": ["text"], "ports": [{"port": 80}]}, now)
    )
    assert transcript.differences_from(released, now) == found
