"""`--docker`, with Debian's engines in an emulated microVM. The tests of one engine share a task, and run in order."""

import contextlib
import json
import tempfile
from pathlib import Path

import pytest

from agentguard.sandbox.microvm import snapshots

from support import docker, isolation
from support.docker import DENIED, LOGIN, PASSWORD, PRIVATE
from support.servers import API, OTHER
from support.user import User, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

HELLO = "hello from the server"
WITH_TESTCONTAINERS = f'''
import json, time, urllib.request
import docker.client
from testcontainers.core.container import DockerContainer, Reaper

docker.client.DEFAULT_TIMEOUT_SECONDS = 900  # under emulation, a container can take minutes to start
FETCH = """
for url in {API}/ {API}/secret {DENIED}/ {OTHER}:8443/ not-up-yet/; do curl -sS https://$url 2>&1 | head -n 1; done
"""

with DockerContainer("base").with_command("httpd -f -p 8000 -h /etc").with_exposed_ports(8000) as container:
    fetched = container.exec(["sh", "-c", FETCH]).output.decode()
    address = f"{{container.get_container_host_ip()}}:{{container.get_exposed_port(8000)}}"
    served = urllib.request.urlopen(f"http://{{address}}/os-release").read().decode()
    while b"Started!" not in b"".join(Reaper._container.get_logs()):
        time.sleep(1)
    print(json.dumps([fetched.splitlines(), address, served]))
'''
DOCKERFILE = f"""
FROM {PRIVATE}/team/base
RUN mkdir /site && curl -fsS https://{API}/in-a-build > /site/index.html
"""
COMPOSE = """
services:
  web:
    image: built
    command: httpd -f -p 8000 -h /site
    ports: ["80:8000"]
  client:
    image: base
    depends_on: [web]
    environment: [HTTP_PROXY, http_proxy]
    volumes: [".:/work", "/tmp:/shared"]
    working_dir: /work
    command:
      - sh
      - -c
      - |
        umask 077; mkdir private
        until curl -fsS http://web:8000 > private/page; do sleep 1; done
        echo line > private/growing; touch /shared/ready
        while sleep 1; do echo line >> private/growing; done
"""


@pytest.fixture(scope="module", params=["bookworm", "trixie"])
def services(request):
    """The mock services of a user, whose task `t` has an engine."""
    with docker.engine_image(request.param) as image, isolation.unprivileged(), contextlib.ExitStack() as stack:
        user = User(Path(tempfile.mkdtemp(prefix="agentguard-test-", dir="/var/tmp")).resolve())
        stack.callback(isolation.remove_tree, user.place)
        made = docker.Services(user, image, stack)
        stack.callback(user.finish)
        user.commit({"test_it.py": WITH_TESTCONTAINERS, "src/Dockerfile": DOCKERFILE, "compose.yaml": COMPOSE})
        until_told = "mkfifo /tmp/end; cat /tmp/end"
        user.ag("run", "-d", "--name=t", "--docker", "--preset=registries", "--", "sh", "-c", until_told)
        yield made


def inside(user, script):
    return user.ag("exec", "t", "--", "sh", "-ec", script).stdout.strip()


def test_testcontainers_starts_a_container_whose_traffic_faces_the_policy(services):
    user = services.user
    with user.start("exec", "t", "--", "python3", "test_it.py") as running:
        wait_for(lambda: services.allowed.requests or running.poll() is not None, 3000)
        if running.poll() is None:
            (asked,) = wait_for(user.approvals, 600)
            assert (asked["subject"], services.asked.connections) == (f"{OTHER}:8443", 0)
            user.ag("approve", asked["id"])
        output, errors = running.communicate()
    assert running.returncode == 0, errors.decode()
    (allowed, by_rule, denied, approved, unknown), address, served = json.loads(output)
    assert (allowed, approved) == (HELLO, HELLO)
    assert f"GET https://{API}/secret was refused" in by_rule
    assert (denied, services.denied.connections) == (f"curl: (6) Could not resolve host: {DENIED}", 0)
    assert unknown == "curl: (6) Could not resolve host: not-up-yet"
    assert (address.partition(":")[0], served) == ("localhost", "ID=test-image\n")
    assert [one.path for one in services.allowed.requests] == ["/"]
    assert services.hub.fetched()
    verdicts = {(one["host"], one["action"], one["reason"]) for one in user.audit(event="connection")}
    assert (DENIED, "deny", "network.deny names it") in verdicts
    assert {host for host, *_ in verdicts} == {docker.HUB, API, OTHER, DENIED}


def test_a_build_pulls_with_a_login_that_stays_outside_and_fetches_through_the_proxy(services):
    said = inside(
        services.user,
        f"""
        echo "$REGISTRY_PASSWORD" | docker login {PRIVATE} --username {LOGIN} --password-stdin >&2
        DOCKER_BUILDKIT=1 docker build --quiet --tag built src >&2
        echo "$REGISTRY_PASSWORD"; cat ~/.docker/config.json
        curl -fsS --unix-socket /var/run/docker.sock http://engine/images/built/json
        """,
    )
    assert "/in-a-build" in [one.path for one in services.allowed.requests]
    assert ("PRIVATE=yes" in said, PASSWORD in said, "SSL_CERT_FILE" in said) == (True, False, False)
    assert {one["host"] for one in services.user.audit(event="credential")} == {PRIVATE}


def test_the_services_of_a_compose_file_reach_each_other_and_the_worktree(services):
    user = services.user
    inside(user, "docker compose up --detach; until test -e /tmp/ready; do sleep 1; done")
    assert inside(user, "curl -fsS http://localhost") == HELLO
    assert "Permission denied" in inside(user, "! cat private/page 2>&1")
    assert f"+{HELLO}" in user.ag("diff", "t").stdout
    shown = user.show("t")
    assert (shown["docker"], shown["limits"]["memory"]["hard"], "pids" in shown["limits"]) == (True, True, False)
    assert "in effect root" in user.ag("show", "t").stdout


def test_containers_end_before_the_export_and_the_store_stays_for_a_resume(services):
    user = services.user
    user.ag("exec", "t", "--", "sh", "-c", ": > /tmp/end", status=None)
    user.ag("wait", "--end", "t", status=None)
    assert (user.show("t")["ended_by"], user.show("t")["left"]) == ("exit", [])
    assert user.files_on("agentguard/t") - user.files_on("main") == {"private/page", "private/growing"}
    assert user.git("show", "agentguard/t:private/page") == HELLO
    exported = user.git("rev-parse", "agentguard/t:private/growing")

    wait_for(lambda: "snapshot is ready" in (user.data / "daemon.log").read_text(), 600)
    images = user.ag("resume", "t", "--", "curl", "--unix-socket", "/var/run/docker.sock", "http://engine/images/json")
    assert ["built:latest"] in [one["RepoTags"] for one in json.loads(images.stdout)]
    assert user.git("rev-parse", "agentguard/t:private/growing") == exported
    assert snapshots.NOTICE in user.show("t")["notices"]
