"""A real dbus-daemon of the user's own, and pydbus programs on it."""

import contextlib
import functools
import json
import subprocess
from pathlib import Path

import pytest

from support.requirements import skip_without
from support.user import need, wait_for, write

NAME = "org.agentguard.Daemon1"
SYSTEM_PYTHON = "/usr/bin/python3"

# It knows none of this machine's services, so no test can start one.
_CONFIG = """<busconfig>
  <type>session</type>
  <listen>{address}</listen>
  <auth>EXTERNAL</auth>
  <servicedir>{services}</servicedir>
  <policy context="default">
    <allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
  </policy>
  <limit name="max_message_size">1000000000</limit>
</busconfig>"""


@functools.cache
def _has_pydbus():
    return subprocess.run([need(SYSTEM_PYTHON), "-c", "import pydbus"], capture_output=True).returncode == 0


class BusError(Exception):
    pass


class Peer:
    def __init__(self, user, env):
        if not _has_pydbus():
            skip_without("python3-pydbus")
        command = [SYSTEM_PYTHON, Path(__file__).with_name("bus_peer.py")]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.process = subprocess.Popen(command, env=user.env | env, cwd="/", **streams)
        self.do("owner")

    def do(self, *request):
        print(json.dumps(request, default=str), file=self.process.stdin)
        answer = json.loads(self.process.stdout.readline() or pytest.fail("the peer has ended"))
        if "error" in answer:
            raise BusError(answer["error"])
        return answer["value"]

    def __getattr__(self, method):
        return lambda *args: self.do("call", method, *args)

    def heard(self, signal, where=lambda *args: True):
        """The arguments of the first such signal, once there is one."""
        return wait_for(lambda: [args for name, *args in self.do("signals") if name == signal and where(*args)])[0]

    def shown(self, count=1):
        """The open notifications, once there are this many."""

        def now():
            return [one for one in self.do("notifications") if one["open"]]

        return wait_for(lambda: len(found := now()) == count and [found], explain=now)[0]

    def press(self, notification, label):
        self.do("invoke", notification["number"], notification["buttons"][label])

    def close(self):
        if self.process.returncode is None:
            self.process.kill()
            self.process.communicate()


class Bus:
    def __init__(self, user, address=None):
        self._user = user
        self._peers = []
        self.path = user.place / "run/bus"
        self.path.parent.mkdir(exist_ok=True)
        self.address = user.env["DBUS_SESSION_BUS_ADDRESS"] = address or f"unix:path={self.path}"
        config = _CONFIG.format(address=self.address, services=user.data.parent / "dbus-1/services")
        command = [need("dbus-daemon"), "--print-address", f"--config-file={write(user.place / 'bus.conf', config)}"]
        self.process = subprocess.Popen(command, env=user.env, stdout=subprocess.PIPE)
        assert self.process.stdout.readline()

    def peer(self, **env):
        self._peers.append(Peer(self._user, env))
        return self._peers[-1]

    def client(self, **env):
        """A peer, once the daemon is on the bus."""
        self._user.tasks()
        peer = self.peer(**env)
        wait_for(lambda: peer.do("owner"))
        return peer

    def desktop(self, capabilities=("actions", "body", "body-markup")):
        (peer := self.peer()).do("serve", capabilities)
        return peer

    def close(self):
        for peer in self._peers:
            peer.close()
        if self.process.returncode is None:
            self.process.kill()
            self.process.communicate()


@pytest.fixture
def own_bus(user):
    with contextlib.closing(Bus(user)) as bus:
        yield bus
