"""The one table of operations, through which both the control socket and D-Bus reach the daemon."""

import contextlib
import functools
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import IO, Any, NamedTuple, TypeVar

import msgspec

from agentguard.daemon.api import alerts, doctor, logs
from agentguard.daemon.api.logins import Logins
from agentguard.daemon.api.starting import Starter
from agentguard.daemon.api.subscriptions import Subscriptions
from agentguard.daemon.app import App
from agentguard.daemon.operations import check, compare, pull_request, rebase, sync
from agentguard.daemon.operations.project_doctor.examine import examine
from agentguard.daemon.state.task import Task
from agentguard.protocol import control
from agentguard.protocol.channel import Channel

_R = TypeVar("_R", bound=control.Request)
_Notes = dict[str, Any]


class Text(NamedTuple):
    """A result that is a long text, such as a diff. `write` writes it to a file, and returns notes on it."""

    write: Callable[[IO[bytes]], Awaitable[_Notes]]

    @contextlib.asynccontextmanager
    async def spooled(self, directory: str) -> AsyncIterator[tuple[_Notes, IO[bytes]]]:
        """Yield the notes, and the text in a temporary file, so that a slow reader holds no task's lock."""
        with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
            notes = await self.write(file)
            file.seek(0)
            yield notes, file


class Dispatcher:
    """Maps each kind of request to its handler, which returns a value, a `Text`, or an awaitable of either."""

    def __init__(self, app: App) -> None:
        self.app = app
        self.kinds: dict[str, type[control.Request]] = {}  # by `op`
        self._handlers: dict[type[control.Request], Callable[[Any, Any], object]] = {}
        manager, review, release, checkpoints = app.manager, app.review, app.release, app.checkpoints
        policies, auditor = app.policies, manager.auditor
        starter, subscriptions, logins = Starter(app), Subscriptions(app), Logins(manager)
        add, add_stream, partial = self._add, self._add_stream, functools.partial

        add(control.Status, lambda _: app.status())
        add(control.Shutdown, lambda r: app.shut_down(if_idle=r.if_idle, keep_tasks=r.keep_tasks))
        add(control.Doctor, lambda r: doctor.examine(manager, r.env))
        add(control.DoctorProject, partial(examine, manager, app.cleanup))

        add_stream(control.Run, app.runs.run)
        add_stream(control.Resume, app.runs.resume)
        add_stream(control.Fork, starter.fork)
        add_stream(control.Attach, app.runs.attach)
        add(control.RunDetached, starter.run_detached)
        add(control.ResumeDetached, starter.resume_detached)
        add_stream(control.Sandbox, app.runs.keep_sandbox)
        add_stream(control.ExecSession, app.runs.serve_exec)
        add(control.RunResult, lambda r: manager.result(r.name))
        add_stream(control.Logs, partial(logs.send, manager))
        add(control.Transcript, partial(logs.transcript, manager))
        add(control.ReadOutput, partial(logs.read, manager))

        add(control.ListTasks, lambda _: manager.tasks())
        add(control.ListNames, lambda _: manager.database.names())
        add(control.Show, lambda r: manager.task(r.name))
        add(control.Stop, lambda r: manager.stop(r.name))
        add(control.Send, app.prompts.send)
        add(control.ClearPrompts, lambda r: app.prompts.clear(r.name))
        add(control.SetTitle, lambda r: app.prompts.set_title(r.name, r.text))
        add_stream(control.Wait, app.waiter.wait)
        add(control.Remove, lambda r: app.cleanup.remove(r.name, force=r.force, with_branch=r.branch))
        add(control.Collect, lambda r: app.cleanup.collect(dry_run=r.dry_run))
        add(control.Publish, lambda r: manager.publish(r.name, r.ports, remove=r.remove))
        add(control.ListActivity, lambda r: list(one.activity) if (one := manager.runner(r.name)) else [])

        add(
            control.Diff,
            lambda r: Text(
                partial(review.diff_with_commits if r.commits else review.diff, r.name, stat=r.stat, context=r.context)
            ),
        )
        add(control.ShowRelease, lambda r: Text(partial(release.show_release, r.name, r.paths, r.caller.cwd)))
        add(control.Release, lambda r: release.release(r.name, r.paths, r.exported))
        add(control.Merge, review.merge)
        add(control.PreviewMerge, partial(check.preview, manager))
        add_stream(control.Check, partial(check.check, manager, app.cleanup))
        add(control.Rebase, partial(rebase.rebase, manager))
        add(control.Compare, lambda r: compare.compare(manager, r.names, app.forecast.refresh))
        add(control.ShowPullRequest, partial(pull_request.show, manager))
        add(control.OpenPullRequest, partial(pull_request.create, manager))
        add(control.UpdateBranch, lambda r: review.update_branch(r.name))
        add(control.Open, lambda r: review.open(r.name))
        add(control.Sync, lambda r: sync.sync(manager, r.name, r.caller, r.others))

        add(control.ListCheckpoints, lambda r: checkpoints.listing(r.name))
        add(control.TakeCheckpoint, lambda r: checkpoints.take(r.name, r.label))
        add(control.CheckpointDiff, lambda r: Text(partial(checkpoints.diff, r.name, r.number, r.since, stat=r.stat)))
        add(control.Rewind, lambda r: checkpoints.rewind(r.name, r.number))

        add(control.ShowPolicy, lambda r: policies.show(r.caller, r.profile))
        add(control.ListAgents, lambda r: policies.agents(r.caller))
        add(control.CheckPolicy, lambda r: policies.check(r.caller))
        add(control.TaskPolicy, subscriptions.policy)
        add(control.ShowUntrusted, lambda r: policies.untrusted(r.caller))
        add(control.Trust, lambda r: manager.database.trust(r.repository, r.digest))
        add(control.ExplainUrl, lambda r: policies.explain(r.caller, r.profile, r.method, r.url))
        add(control.ExplainPath, lambda r: policies.explain_path(r.caller, r.profile, r.path))
        add(control.ListApprovals, lambda _: app.approvals())
        add(control.Resolve, self._resolve)

        add_stream(control.Watch, subscriptions.everything)
        add_stream(control.WatchTask, subscriptions.task)
        add_stream(control.WatchScreen, subscriptions.screen)

        add(control.AuditFiles, lambda r: auditor.files(r.name))
        add(control.AuditVerify, lambda r: auditor.verify(r.name))
        add(control.AuditRemove, lambda r: auditor.discard(r.name, manager.database.find(r.name)))
        add(control.ListAlerts, lambda r: alerts.listed(manager, r.name))
        add_stream(control.FollowAlerts, lambda client, r: alerts.follow(manager, client, r.name))

        add_stream(control.Login, logins.sign_in)
        add(control.Logout, logins.forget)
        add_stream(control.Image, self._image)

    def _add(self, kind: type[_R], handler: Callable[[_R], object]) -> None:
        self._add_stream(kind, lambda _, request: handler(request))

    def _add_stream(self, kind: type[_R], handler: Callable[[Channel, _R], object]) -> None:
        """Add an operation whose handler talks on the client's connection. Only the control socket can serve it."""
        self.kinds[str(kind.__struct_config__.tag)] = kind
        self._handlers[kind] = handler

    async def dispatch(self, request: control.Request, client: Channel | None = None) -> Any:
        """Carry a request out, and return its result as plain values, or as a `Text`."""
        if isinstance(request, control.TaskRequest):
            self.app.manager.task(request.name)
        if isinstance(request, control.Show | control.ListTasks):
            await self.app.forecast.refresh(briefly=isinstance(request, control.ListTasks))
        result = self._handlers[type(request)](client, request)
        result = await result if isinstance(result, Awaitable) else result
        return result if isinstance(result, Text) else _plain(result)

    def _image(self, client: Channel, request: control.Image) -> object:
        from agentguard.daemon.api.images import Images  # the first `run` does not wait for it

        return Images(self.app.manager, client, request).answer()

    def _resolve(self, request: control.Resolve) -> object:
        by = request.by if request.process is None else f"{request.by}, process {request.process}"
        return self.app.manager.approvals.resolve(request.id, allow=request.allow, scope=request.scope, by=by)


def _plain(value: object) -> object:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.public() if isinstance(value, Task) else msgspec.to_builtins(value)
