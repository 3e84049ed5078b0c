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
@pytest.mark.slow
def test_the_image_commands_answer_the_same(image, user, release):
    now = transcript.record_images(user, image.kernel)
    assert transcript.differences_from(load(release, "image-commands"), now) == []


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
