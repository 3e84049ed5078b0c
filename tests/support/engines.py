"""Container engines that a test starts for itself, rootless, with a store that goes when the test ends.

They need subordinate ids, which the suite can give its users only when root has started it.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import isolation, registry
from support.user import QUIET_DEFAULTS, SYSTEM_PATH, descendants, need, processes_with, wait_for, write

KINDS = ("podman", "podman-service")


class Podman:
    """The Podman of the user's own."""

    client = "podman"

    def __init__(self, user):
        self.user, self.place = user, Path(tempfile.mkdtemp(prefix="ag-engine-", dir="/var/tmp"))
        self.program = os.environ.get("PODMAN") or need("podman", SYSTEM_PATH)
        (self.place / "run").mkdir(0o700)
        # crun refuses a machine with both versions of cgroups mounted.
        settings = f'[network]\nnetwork_config_dir = "{self.place}/networks"\n[engine]\nruntime = "runc"\n'
        self.config = write(self.place / "config/containers/containers.conf", settings)
        places = f'runroot = "{self.place}/run/containers"\ngraphroot = "{self.place}/store"'
        write(self.config.with_name("storage.conf"), f'[storage]\ndriver = "overlay"\n{places}\n')
        self.start()

    def start(self):
        (self.user.home / ".config/containers").symlink_to(self.config.parent)
        self.user.env["XDG_RUNTIME_DIR"] = str(self.place / "run")
        self._put_on_path()

    def _put_on_path(self):
        program = self.program if self.client == "podman" else need(self.client)
        if program != shutil.which(self.client, path=self.user.env["PATH"]):
            (folder := self.user.home / "engine/bin").mkdir(parents=True)
            (folder / self.client).symlink_to(program)
            self.user.add_to_path(folder)

    def call(self, *words, **options):
        return self.user.call(self.client, *words, **options).stdout

    def containers(self):
        return self.call("ps", "--all", "--quiet").split()

    def names(self):
        return self.call("ps", "--all", "--format={{.Names}}").split()

    def images(self):
        return self.call("images", "--format={{.Repository}}:{{.Tag}}").split()

    def volumes(self):
        return self.call("volume", "ls", "--quiet").split()

    def processes(self):
        """The ids of a running task's processes: its container's, its client's and its monitor's."""
        (name,) = self.call("ps", "--format={{.Names}}").split()
        first = int(self.call("inspect", "--format={{.State.Pid}}", name))
        return [first, *descendants(first), *processes_with(f'"{name}"'), *processes_with(f"\0{name}\0")]

    def close(self):
        """Remove the engine's containers and its store, and end its pause process."""
        self._remove_containers()
        self._remove_store()

    def _remove_containers(self):
        if found := self.containers():
            self.call("rm", "--force", *found, status=None)

    def _remove_store(self):
        with isolation.as_root():
            for file in self.place.glob("run/libpod/tmp/pause.pid"):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(file.read_text()), signal.SIGKILL)
            wait_for(lambda: shutil.rmtree(self.place, ignore_errors=True) or not self.place.exists())


class PodmanService(Podman):
    """`podman system service`, run by another user, and in a mount namespace that lacks all of the client's files."""

    def start(self):
        self.socket, self._log = self.place / "api.sock", self.user.place / "engine.log"
        self.place.chmod(0o711)
        with isolation.as_root():
            for path in (self.place, *self.place.rglob("*")):
                os.chown(path, isolation.ENGINE_USER, isolation.ENGINE_USER)
        self.user.env["CONTAINER_HOST" if self.client == "podman" else "DOCKER_HOST"] = f"unix://{self.socket}"
        self._put_on_path()
        self.serve()

    def serve(self):
        variables = {"HOME": self.place, "XDG_CONFIG_HOME": self.place / "config", "PATH": SYSTEM_PATH}
        with open(self._log, "ab") as log:
            self._service = subprocess.Popen(
                [self.program, "system", "service", "--time=0", f"unix://{self.socket}"],
                env={**variables, "XDG_RUNTIME_DIR": self.place / "run"},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=isolation.apart_as(isolation.ENGINE_USER, self.user.place),  # noqa: PLW1509
            )
        wait_for(self.socket.exists, explain=self._log.read_text)
        with isolation.as_root():
            self.socket.chmod(0o666)

    def signal(self, number):
        """Signal the service, and not the containers that it has started."""
        with isolation.as_root():
            os.killpg(self._service.pid, number)

    def stop(self):
        if self._service.poll() is None:
            self.signal(signal.SIGKILL)
            self._service.wait()
            with isolation.as_root():
                self.socket.unlink()

    def close(self):
        if self._service.poll() is None:
            self.signal(signal.SIGCONT)
        else:
            self.serve()
        self._remove_containers()
        self.stop()
        self._remove_store()


class PodmanServiceForDocker(PodmanService):
    """The same, with Docker's client."""

    client = "docker"


class PodmanWithRunsc(Podman):
    """It knows gVisor's runsc, which needs flags to run rootless."""

    def start(self):
        script = f'#!/bin/sh\nexec {os.environ.get("RUNSC") or need("runsc")} --ignore-cgroups --network=none "$@"\n'
        runsc = write(self.place / "bin/runsc", script, 0o755)
        write(self.config, f'{self.config.read_text()}[engine.runtimes]\nrunsc = ["{runsc}"]\n')
        super().start()


class Docker(Podman):
    """A rootless dockerd, with no network of its own."""

    client = "docker"

    def start(self):
        dockerd, kit = need("dockerd"), need("rootlesskit")
        self._put_on_path()
        self.socket, log = self.place / "run/docker.sock", self.user.place / "engine.log"
        self.user.env["DOCKER_HOST"] = f"unix://{self.socket}"
        flags = "--bridge=none", "--iptables=false", "--ip-forward=false", f"--data-root={self.place}/store"
        # It gets a /run of its own, so it finds no other engine's sockets.
        script = 'mount -t tmpfs tmpfs /run && exec unshare --net "$@"'
        with open(log, "wb") as output:
            self._service = subprocess.Popen(
                [
                    kit,
                    "--propagation=rslave",
                    "sh",
                    "-c",
                    script,
                    "sh",
                    dockerd,
                    f"--host=unix://{self.socket}",
                    *flags,
                ],
                env={"HOME": self.place, "XDG_RUNTIME_DIR": self.place / "run", "PATH": os.environ["PATH"]},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            wait_for(lambda: "API listen on" in log.read_text() or self._service.poll() is not None, 150, log.read_text)
            assert self._service.poll() is None, log.read_text()
        except BaseException:
            self._stop()
            raise

    def _stop(self):
        self._service.terminate()
        self._service.wait()
        self._remove_store()

    def close(self):
        self._remove_containers()
        self._stop()


_ENGINES = {
    "podman": Podman,
    "podman-service": PodmanService,
    "podman-with-runsc": PodmanWithRunsc,
    "docker": Docker,
    "docker-with-podman": PodmanServiceForDocker,
}


@contextlib.contextmanager
def chosen(user, kind, small_root, more=""):
    """Start an engine, and make it the user's default back end. The service gets the small image."""
    if not isolation.STARTED_AS_ROOT:
        pytest.skip("needs root, to give its user subordinate ids: sudo tests/run -m root")
    for program in ("podman", "runc", "newuidmap"):
        need(program, f"{SYSTEM_PATH}:/usr/sbin")
    need(_ENGINES[kind].client)
    more += '\ncontainer.runtime = "runsc"' * kind.endswith("runsc")
    if issubclass(_ENGINES[kind], PodmanService):
        registry.install(user, small_root(), "small")
        more += '\nimage = "small"'
    engine = _ENGINES[kind](user)
    user.defaults(f'backend = "container"\ncontainer.engine = "{engine.client}"\n{more}\n{QUIET_DEFAULTS}')
    try:
        yield engine
    finally:
        try:
            user.finish()
        finally:
            engine.close()
