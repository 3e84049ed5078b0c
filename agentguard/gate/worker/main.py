"""Process 1 of a worker's jail: sets its limits, and answers the daemon's requests one after another."""

import functools
import operator
import os
import resource
import signal
from collections.abc import Callable
from typing import Any

import msgspec
import pygit2

from agentguard.errors import AgentGuardError
from agentguard.gate import path_lists, python_imports
from agentguard.gate import worker_messages as messages
from agentguard.gate.worker import check, lost_work, objects, push_check, releases
from agentguard.gate.worker.link import Link
from agentguard.git import packs
from agentguard.git.command import Git, make_bare
from agentguard.git.repository import read_optional
from agentguard.protocol import frames
from agentguard.util import atomic

_REPOSITORY = "/tmp/quarantine.git"
_MAX_TEXT = 4000


def _check(link: Link, request: messages.Check) -> messages.Verdict:
    found = check.check_commits(link.git, request.tip, link.with_all_releases(request.rules), link.checkout)
    if request.wants_list and not path_lists.fits(found.held):
        link.send_list(found.held)
    held, flagged = path_lists.fold(found.held), path_lists.fold(found.flagged)
    return messages.Verdict(found.tip, found.start, found.commits, held, len(found.held), flagged, len(found.flagged))


def _would_hold(link: Link, request: messages.WouldHold) -> dict[str, str]:
    return path_lists.fold(
        check.would_hold(link.git, request.commit, link.with_all_releases(request.rules), link.checkout)
    )


def _check_merge(link: Link, request: messages.CheckMerge) -> dict[str, str]:
    return path_lists.fold(
        check.held_after_merge(link.git, request, link.with_all_releases(request.rules), link.checkout)
    )


HANDLERS: dict[type, Callable[[Link, Any], object]] = {
    messages.Hello: lambda link, request: None,
    messages.IndexPack: objects.index_pack,
    messages.PackObjects: objects.pack_objects,
    messages.Missing: objects.missing,
    messages.Summarize: objects.summarize,
    messages.Describe: objects.describe,
    messages.CountFiles: objects.count_files,
    messages.Diff: objects.diff,
    messages.LargeFiles: objects.large_files,
    messages.MergeTrees: objects.merge,
    messages.ReapplyHeld: objects.reapply_held,
    messages.Check: _check,
    messages.WouldHold: _would_hold,
    messages.CheckMerge: _check_merge,
    messages.CheckPush: push_check.check_push,
    messages.ListSubjects: push_check.list_subjects,
    messages.SelectHeld: releases.select_held,
    messages.HeldDiff: releases.held_diff,
    messages.Release: releases.release,
    messages.ReleaseOwn: releases.release_own,
    messages.ReleasedText: releases.released_text,
    messages.FindLostWork: lost_work.find,
}
_REQUEST = functools.reduce(operator.or_, HANDLERS)

python_imports.installed_modules()  # in the launcher, since a jail does not show the installation


def serve(channel_fd: int) -> None:
    """Limit this process and its children, and answer requests until the daemon disconnects."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the launcher ignores it, which would hide git's exit status
    for kind, most in ((resource.RLIMIT_DATA, messages.MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (hard if 0 <= hard < most else most,) * 2)
    answer_requests(frames.BlockingChannel(channel_fd), _REPOSITORY, messages.INPUT)


def answer_requests(channel: frames.BlockingChannel, repository: str, input_dir: str) -> None:
    """Answer requests in a new bare `repository`, whose alternate is the input. The first must be a Hello."""
    make_bare(repository, {"objects/info/alternates": f"{input_dir}/objects\n"})
    try:
        request = hello = msgspec.convert(channel.receive_message(), messages.Hello)
        git = Git(hello.git, repository, {"PATH": hello.search_path}).own(repository)
        link = Link(channel, packs.limited(git), input_dir)
        link.trees()  # libgit2's first use is slow, and a spare has time for it
        while True:
            if shallow := read_optional(os.path.join(input_dir, "shallow")):
                atomic.replace(os.path.join(repository, "shallow"), shallow.encode())
            link.send(_answer(link, request))
            request = msgspec.convert(channel.receive_message(), _REQUEST)
    except (EOFError, ConnectionError):
        return


def _answer(link: Link, request: messages.Message) -> messages.Result | messages.Failure:
    try:
        return messages.Result(HANDLERS[type(request)](link, request))
    except AgentGuardError as error:
        message, fix = error.message, error.fix
    except MemoryError:
        message, fix = f"checking it takes more than {messages.MEMORY_BYTES >> 30} GiB of memory", ""
    except (pygit2.GitError, KeyError, ValueError) as error:
        message, fix = f"an object is missing or damaged: {error}", ""
    except Exception as error:
        message, fix = f"the gate's worker failed: {type(error).__name__}: {error}", ""
    return messages.Failure(message[:_MAX_TEXT], fix[:_MAX_TEXT])
