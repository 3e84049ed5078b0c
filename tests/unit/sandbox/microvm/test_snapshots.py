"""Which VMs share a snapshot, how many are kept, and what is done when one cannot be made or loaded."""

import asyncio
import os
from pathlib import Path

import pytest

from agentguard.errors import AgentGuardError
from agentguard.sandbox.microvm import snapshots, vm, vmm
from agentguard.sandbox.spec import HostPaths

from support.user import write

FILES = ("vmm", "kernel", "initramfs", "root")


@pytest.fixture
def spec(place):
    program, *files = (str(write(place / name, name)) for name in FILES)
    return vmm.Spec(vmm.Vmm("qemu", program), *files, 2, 512 << 20, 1 << 30, may_restore=True)


def test_the_key_changes_with_all_that_a_snapshot_depends_on(spec, place):
    others = [{"cpus": 1}, {"memory": 1 << 30}, {"disk": 2 << 30}]
    others += [{"vmm": spec.vmm._replace(**change)} for change in ({"emulated": True}, {"name": "firecracker"})]
    keys = [snapshots.key(spec._replace(**other)) for other in ({}, *others)]
    assert snapshots.key(spec._replace(cpu_share=0.5)) == keys[0]
    for name in FILES:
        write(place / "new", "upgraded").rename(place / name)
        keys.append(snapshots.key(spec))
    assert len(set(keys)) == len(keys)


def test_the_least_recently_used_go_when_there_are_too_many_or_they_are_too_large(place, monkeypatch):
    for number, name in enumerate(["unfinished.new", *"abcdef"]):
        os.utime(write(place / name / "state", os.urandom(1 << 16)).parent, (number, number))
    snapshots.evict(str(place))
    assert sorted(os.listdir(place)) == [*"cdef", "unfinished.new"]
    monkeypatch.setattr(snapshots, "_MAX_TOTAL_BYTES", 5 << 15)
    snapshots.evict(str(place))
    assert sorted(os.listdir(place)) == [*"ef", "unfinished.new"]


class Machines:
    """Stands in for the VMM. `save` writes a template's file, and `fails` tells which VMs do not start."""

    def __init__(self, place, spec, monkeypatch):
        self.save, self.fails, self.events = lambda state: write(state, "saved"), lambda spec: False, []
        self._place, self._spec, self._store = place, spec, snapshots.Snapshots(str(place), None)
        monkeypatch.setattr(vm, "boot", self._boot)
        monkeypatch.setattr(vm, "save_template", self._save)
        monkeypatch.setattr(snapshots, "_MIN_FREE_BYTES", 0)

    async def _boot(self, spec, *_):
        self.events.append("restore" if spec.restored_from else "boot")
        if self.fails(spec):
            raise AgentGuardError("it has ended")

    async def _save(self, spec, folder, *_):
        self.events.append("save")
        self.save(Path(folder, "state"))

    def start(self, times=1):
        async def start():
            self._store.make_later(self._spec, HostPaths())
            await self._store.start_spare(self._spec, str(self._place / "machine"), HostPaths())

        for _ in range(times):
            asyncio.run(start())
        return " ".join(self.events)


@pytest.fixture
def machines(place, spec, monkeypatch):
    return Machines(place, spec, monkeypatch)


def test_a_snapshot_is_made_once_and_fits_only_a_disk_of_its_size(machines, place):
    assert machines.start(2) == "save restore restore"
    write(place / "machine/disk", "shorter")
    assert machines.start() == "save restore restore boot"


def test_a_snapshot_that_does_not_load_is_made_only_once_more(machines, caplog):
    machines.fails = lambda spec: spec.restored_from
    assert machines.start(3) == "save restore boot save restore boot boot"
    assert "did not start from its snapshot: 'it has ended'" in caplog.text


def test_a_snapshot_is_not_blamed_for_a_disk_on_which_no_vm_starts(machines):
    machines.fails = lambda spec: True
    with pytest.raises(AgentGuardError):
        machines.start()
    machines.fails = lambda spec: False
    assert machines.start() == "save restore boot restore"


@pytest.mark.parametrize(
    ("save", "reason"),
    [
        (lambda state: state.symlink_to("/dev/zero"), "no plain file"),
        (lambda state: state.mkdir(), "no plain file"),
        (lambda state: state.hardlink_to(state.with_name("disk")), "no plain file"),
        (lambda state: None, "No such file"),
        (lambda state: write(state, os.urandom(1 << 17)), "limits.memory is too large"),
    ],
)
def test_what_is_no_snapshot_is_not_kept(machines, place, monkeypatch, caplog, save, reason):
    monkeypatch.setattr(vmm, "MAX_SNAPSHOT_BYTES", 1 << 16)
    machines.save = save
    assert machines.start(3) == "save boot save boot boot"
    assert (reason in caplog.text, os.listdir(place / "snapshots")) == (True, [])


def test_none_is_made_on_a_disk_that_is_nearly_full(machines, monkeypatch, caplog):
    monkeypatch.setattr(snapshots, "_MIN_FREE_BYTES", 1 << 60)
    assert (machines.start(), "of the disk are free" in caplog.text) == ("boot", True)
