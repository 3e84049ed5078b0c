import base64
import json

import pytest

from agentguard.errors import AgentGuardError
from agentguard.oci import logins
from agentguard.policy.image_reference import Reference

from support.user import write


def find(place, reference, **env):
    login = logins.find(Reference.parse(reference), {"HOME": str(place), "PATH": f"{place}/bin:/bin", **env})
    return login and login[1:]


def auths(pairs):
    return json.dumps(
        {"auths": {key: {"auth": base64.b64encode(pair.encode()).decode()} for key, pair in pairs.items()}}
    )


def test_the_login_is_that_of_the_registry_and_the_longest_namespace(place):
    pairs = {"https://index.docker.io/v1/": "hub:a:b", "https://r.test/v2/": "docker:p", "r.test:5000": "port:p"}
    write(place / ".docker/config.json", "\ufeff" + auths(pairs))
    write(place / "run/containers/auth.json", auths({"r.test/team": "team:p", "r.test/team/a": "a:p"}))
    names = ("debian", "r.test/x", "r.test:5000/x", "r.test/team/a", "r.test/team/ab", "r.test/teams", "ar.test/x")
    found = [find(place, name, XDG_RUNTIME_DIR=f"{place}/run") for name in names]
    assert [one and one[0] for one in found] == ["hub", "docker", "port", "a", "team", "docker", None]
    assert found[0] == ("hub", "a:b", "")


def test_the_tokens_that_a_login_by_browser_leaves_are_no_password(place):
    hub = "https://index.docker.io/v1/"
    tokens = {f"{hub}access-token": "me:access", f"{hub}refresh-token": "me:refresh"}
    for pairs, expected in (({hub: "me:password"} | tokens, ("me", "password", "")), (tokens, None)):
        write(place / ".docker/config.json", auths(pairs))
        assert find(place, "debian") == expected


def test_of_two_keys_for_one_registry_its_plain_name_counts(place):
    write(place / ".docker/config.json", auths({"r.test": "new:p", "https://r.test/v1/": "old:p"}))
    assert find(place, "r.test/a")[0] == "new"


def test_a_credential_helper_is_asked(place):
    script = """#!/bin/sh
    case $(cat) in
    r.test) echo '{"Username": "me", "Secret": "p"}' ;;
    https://index.docker.io/v1/) echo '{"Username": "<token>", "Secret": "t"}' ;;
    locked.test) echo the keyring is locked; exit 1 ;;
    *) echo credentials not found in native keychain; exit 1 ;;
    esac"""
    write(place / "bin/docker-credential-mine", script, 0o755)
    config = {"credsStore": "mine", "credHelpers": {"gone.test": "gone"}, "auths": {"r.test": {}}}
    write(place / ".docker/config.json", json.dumps(config))
    assert [find(place, name) for name in ("r.test/a", "a", "other.test/a")] == [("me", "p", ""), ("", "", "t"), None]
    for name, says in {"locked.test/a": "keyring is locked", "gone.test/a": "credential-gone, which is not on"}.items():
        with pytest.raises(AgentGuardError, match=says):
            find(place, name)


def test_a_damaged_file_is_named_and_not_quoted(place):
    write(place / ".docker/config.json", '{"auths": {"r.test": {"auth": "c2VjcmV0"')
    with pytest.raises(AgentGuardError, match=r"config\.json") as raised:
        find(place, "r.test/a")
    assert "c2VjcmV0" not in raised.value.message
