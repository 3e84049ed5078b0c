"""What each back end can do. The daemon asks this table, and does not compare back ends' names."""

from typing import NamedTuple


class Capabilities(NamedTuple):
    own_kernel: bool
    """The command runs on another kernel than the host's, so the host's CPU affinity does not bind it directly."""

    worktree_on_host: bool
    """The worktree is a host directory that the task writes directly: it can be watched, and a spare moved in."""

    own_programs: bool
    """Its root is an image, which may have programs that the host lacks."""

    measures_command: bool
    """Its figures for memory and processes are the command's, and not those of a virtual machine around it."""

    copies_mounts: bool = False
    """It has copies of the host's directories, which its runner must read to bring them up to date."""

    overlays: bool = True
    """It can show a host directory copy-on-write."""

    has_engine: bool = False
    """A container engine has its volumes, so they are measured from inside and removed by the engine."""

    gpu: bool = False
    """It can show the host's GPUs."""


CAPABILITIES = {
    "jail": Capabilities(own_kernel=False, worktree_on_host=True, own_programs=False, measures_command=True, gpu=True),
    "gvisor": Capabilities(own_kernel=True, worktree_on_host=False, own_programs=False, measures_command=True),
    "container": Capabilities(
        own_kernel=False,
        worktree_on_host=False,
        own_programs=False,
        measures_command=True,
        overlays=False,
        has_engine=True,
    ),
    "microvm": Capabilities(
        own_kernel=True,
        worktree_on_host=False,
        own_programs=True,
        measures_command=False,
        copies_mounts=True,
        overlays=False,
    ),
}
