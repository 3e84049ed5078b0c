"""Each release's config keys and SDK still hold, and the comparison notices a change."""

import pytest

from support import interface, transcript
from support.interface import differences
from support.releases import each_release, load


@each_release
def test_the_json_of_every_command_that_takes_the_flag_is_recorded(release):
    commands = load(release, "interface")["commands"]
    recorded = {line.split()[0] for name in ("commands", "image-commands") for line in load(release, name)["json"]}
    assert recorded == {name for name, flags in commands.items() if "--json" in flags}


@each_release
def test_every_config_key_has_its_types_and_default(release):
    assert differences(load(release, "interface")["config"], interface.config_keys()) == []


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
