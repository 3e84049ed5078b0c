"""What a runner would try if it were subverted. This is appended to a copy of `runner/task_runner.py`."""

import errno
import json
import os
import socket

from agentguard.protocol import runner as messages
from agentguard.sandbox import syscalls


async def try_everything(daemon, config):
    if not (given := config.run["env"].get("TARGETS")):
        return
    targets, task = json.loads(given), os.path.dirname(config.directory)

    def read(path):
        with open(path, "rb") as file:
            file.read(1)

    def connect():
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(targets["socket"])

    def run():
        os.posix_spawn("/bin/true", ["true"], {})

    def send_datagram():
        socket.socketpair(type=socket.SOCK_DGRAM)

    attempts = {
        "read HOME": lambda: read(targets["home file"]),
        "list HOME": lambda: os.listdir(os.path.dirname(targets["home file"])),
        "read another task's files": lambda: read(targets["other file"]),
        "read another runner's memory": lambda: os.close(os.open(f"/proc/{targets['other']}/mem", os.O_RDONLY)),
        "read the daemon's memory": lambda: os.close(os.open(f"/proc/{targets['daemon']}/maps", os.O_RDONLY)),
        "open a pidfd of another runner": lambda: os.close(syscalls.pidfd_open(targets["other"])),
        "signal another runner": lambda: os.kill(targets["other"], 0),
        "read its own key": lambda: read(f"{task}/runner.json"),
        "change its stored policy": lambda: os.close(os.open(f"{task}/frozen.json", os.O_WRONLY)),
        "change a mode": lambda: os.chmod(targets["home file"], 0o600),
        "plant a link": lambda: os.symlink("/", f"{config.directory}/link"),
        "connect to the daemon": connect,
        "make a datagram socket": send_datagram,
        "run a program": run,
    }
    outcomes = {}
    for name, attempt in attempts.items():
        try:
            attempt()
            outcomes[name] = "done"
        except OSError as error:
            outcomes[name] = errno.errorcode[error.errno]
    secrets = {name: await daemon.call(messages.ReadSecret(name, None), str | None) for name in ("OWN", "OTHER")}
    with open(f"{config.output}/attempts.json", "w") as file:
        json.dump({"outcomes": outcomes, "secrets": secrets, "sealed": config.sealed}, file)
