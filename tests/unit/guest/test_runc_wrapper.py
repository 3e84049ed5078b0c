"""What a container's OCI spec gains and loses before runc reads it."""

import json
import os
import subprocess

import pytest

from agentguard.daemon.planning import docker
from agentguard.guest.supervisor import runc_wrapper
from agentguard.policy.schema import Policy

from support.user import write

PROXY = "http://127.0.0.1:61080"


@pytest.fixture
def settings(tmp_path):
    for name, text in {"ca-bundle.pem": "all\n", "ca-added.pem": "added\n", "cacerts": "keystore"}.items():
        write(tmp_path / "roots" / name, text)
    write(tmp_path / ".docker/daemon.json", "{}")
    write(tmp_path / "image/etc/ssl/certs/ca-certificates.crt", "image\n")
    options, _ = docker.engine(Policy(), {"PATH": "/bin"}, {"HOME": str(tmp_path)}, None, adds_roots=True)
    return options.containers | {"roots": str(tmp_path / "roots")}


def variables(process):
    return dict(entry.split("=", 1) for entry in process["env"])


def create(tmp_path, settings, *env):
    """Give the container's variables, and a function that reads the file which one names."""
    spec = {"root": {"path": "../image"}, "mounts": [{"destination": "/volume"}], "process": {"env": env}}
    path = write(tmp_path / "bundle/config.json", json.dumps(spec))
    runc_wrapper.edit(["--root", "/run", "create", "--bundle", str(path.parent), "id"], settings)
    spec = json.loads(path.read_text())
    found, mount = variables(spec["process"]), spec["mounts"][-1]
    return found, lambda name: open(found[name].replace(mount["destination"], mount["source"])).read()


def test_a_container_trusts_the_tasks_roots_and_its_own(tmp_path, settings):
    write(tmp_path / "image/own.pem", "own\n")
    write(tmp_path / "image/volume/ca.pem", "covered\n")
    write(tmp_path / "outside.pem", "outside\n")
    (tmp_path / "image/link.pem").symlink_to(tmp_path / "outside.pem")
    os.mkfifo(tmp_path / "image/fifo")
    kept = {"PIP_CERT": "/volume/ca.pem", "DENO_CERT": "/link.pem", "AWS_CA_BUNDLE": "/fifo", "A": "b=c"}
    env, read = create(tmp_path, settings, "CURL_CA_BUNDLE=/own.pem", *map("=".join, kept.items()))
    assert [read(name) for name in ("SSL_CERT_FILE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")] == [
        "all\nimage\n",
        "all\nown\n",
        "added\n",
    ]
    assert kept.items() <= env.items()
    assert env["SSL_CERT_FILE"] in read("APT_CONFIG")
    assert env["SSL_CERT_FILE"] in read("SYSTEM_WGETRC")
    assert "JAVA_TOOL_OPTIONS" not in env


def test_java_gets_the_keystore_unless_it_has_been_given_one(tmp_path, settings):
    env, _ = create(tmp_path, settings, "JAVA_HOME=/opt/java", "JAVA_TOOL_OPTIONS=-Xmx1g")
    assert env["JAVA_TOOL_OPTIONS"] == "-Xmx1g -Djavax.net.ssl.trustStore=/dev/.agentguard/cacerts"
    env, _ = create(tmp_path, settings, "JAVA_HOME=/opt/java", "JAVA_TOOL_OPTIONS=-Djavax.net.ssl.trustStore=/own")
    assert env["JAVA_TOOL_OPTIONS"] == "-Djavax.net.ssl.trustStore=/own"


def test_without_a_ca_only_the_commands_own_proxy_is_dropped(tmp_path, settings):
    env, _ = create(tmp_path, settings | {"roots": None}, f"https_proxy={PROXY}", "HTTP_PROXY=http://squid:3128")
    assert env == {"HTTP_PROXY": "http://squid:3128"}


def test_an_exec_gets_what_its_container_got_but_keeps_its_own_choices(tmp_path, settings):
    container, _ = create(tmp_path, settings)
    path = write(tmp_path / "process.json", json.dumps({"env": ["PIP_CERT=/mine", f"HTTPS_PROXY={PROXY}"]}))
    runc_wrapper.edit(["--log", f"{tmp_path}/bundle/log.json", "exec", "--process", str(path), "id"], settings)
    assert variables(json.loads(path.read_text())) == container | {"PIP_CERT": "/mine"}


def test_runc_runs_only_if_the_edit_has_succeeded_and_most_calls_need_none(tmp_path):
    runc = write(tmp_path / "it's here/runc", '#!/bin/sh\necho "$@"', 0o755)
    script = write(tmp_path / "wrapper", runc_wrapper.script("false", str(runc)))
    done = [subprocess.run(["sh", script, "--root", "/r", verb], capture_output=True) for verb in ("state", "create")]
    assert [(one.returncode, one.stdout) for one in done] == [(0, b"--root /r state\n"), (1, b"")]
