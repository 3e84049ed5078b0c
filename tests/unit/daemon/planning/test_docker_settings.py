"""What a task's Docker engine takes of the user's set-up, and what it never does."""

import codecs

import pytest

from agentguard.daemon.planning import docker
from agentguard.policy.hosts import Target
from agentguard.policy.load import load
from agentguard.policy.network import NetworkRules
from agentguard.policy.requests import RequestFacts
from agentguard.policy.schema import NetworkPolicy, Policy
from agentguard.sandbox.microvm.docker import with_mounts
from agentguard.sandbox.spec import Mount, MountKind

from support.docker import HUB
from support.user import write


def engine(home, daemon_json, **network):
    write(home / ".docker/daemon.json", daemon_json)
    env = {"PATH": "bin:/opt/bin", "API_KEY": "placeholder"}
    return docker.engine(Policy(network=NetworkPolicy(**network)), env, {"HOME": str(home)}, None, adds_roots=False)


def test_only_the_registries_come_from_the_users_own_engine(tmp_path):
    text = b'{"registry-mirrors": ["https://mirror.example.test"],\r\n "hosts": ["tcp://0.0.0.0:2375"]}\r\n'
    options, left_out = engine(tmp_path, codecs.BOM_UTF8 + text)
    assert (options.config, left_out) == ({"registry-mirrors": ["https://mirror.example.test"]}, [])
    assert options.env == {"PATH": "/opt/bin"}


@pytest.mark.parametrize(
    "text", [b"{", b"[]", b'{"registry-mirrors": 1}', b"\xff", b'{"registry-mirrors": ["https://me:secret@m.test"]}']
)
def test_a_file_that_cannot_be_used_is_named(tmp_path, text):
    options, (left_out,) = engine(tmp_path, text, deny=(HUB,))
    assert (options.config, left_out.what) == ({}, f"the registries of {tmp_path}/.docker/daemon.json")
    assert "secret" not in repr(left_out)


def test_the_preset_is_suggested_until_docker_hub_is_allowed_and_it_allows_no_push(tmp_path):
    assert [one.fix for one in engine(tmp_path, "")[1]] == ["--preset registries"]
    network = load({"HOME": str(tmp_path)}, None, "sh", None, {"network": {"presets": ["registries"]}}).policy.network
    assert engine(tmp_path, "", rules=network.rules)[1] == []
    requests = (RequestFacts(Target(HUB, 443), True, (method,), "/v2/me/app/manifests/1") for method in ("GET", "PUT"))
    assert [NetworkRules(network, {}).request(one).action for one in requests] == ["allow", "ask"]


def test_nothing_leads_the_command_to_the_hosts_engine():
    env = docker.variables({"DOCKER_HOST": "tcp://build.example.test:2376", "DOCKER_CONTEXT": "build", "NO_PROXY": "a"})
    assert (env["DOCKER_HOST"], "DOCKER_CONTEXT" in env) == ("unix:///var/run/docker.sock", False)
    shown = [Mount(MountKind.RO_BIND, path, path) for path in ("/run/docker.sock", "/etc/docker/key.json", "/data")]
    assert [one.path for one in with_mounts(shown) if one.kind == MountKind.RO_BIND] == ["/data"]
