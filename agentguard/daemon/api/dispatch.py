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
from agentguard.daemon.operations import check, compare, ports, pull_request, rebase, sync
from agentguard.daemon.operations.project_doctor.examine import examine
from agentguard.daemon.state.task import Task
from agentguard.protocol import control, daemon_requests, policy_requests, review_requests, task_requests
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

        add(daemon_requests.Status, lambda _: app.status())
        add(daemon_requests.Shutdown, lambda r: app.shut_down(if_idle=r.if_idle, keep_tasks=r.keep_tasks))
        add(daemon_requests.Doctor, lambda r: doctor.examine(manager, r.env))
        add(daemon_requests.DoctorProject, partial(examine, manager, app.cleanup))

        add_stream(task_requests.Run, app.runs.run)
        add_stream(task_requests.Resume, app.runs.resume)
        add_stream(task_requests.Fork, starter.fork)
        add_stream(task_requests.Attach, app.runs.attach)
        add(task_requests.RunDetached, starter.run_detached)
        add(task_requests.ResumeDetached, starter.resume_detached)
        add_stream(task_requests.Sandbox, app.runs.keep_sandbox)
        add_stream(task_requests.ExecSession, app.runs.serve_exec)
        add(task_requests.RunResult, lambda r: manager.result(r.name))
        add_stream(task_requests.Logs, partial(logs.send, manager))
        add(task_requests.Transcript, partial(logs.transcript, manager))
        add(task_requests.ReadOutput, partial(logs.read, manager))

        add(task_requests.ListTasks, lambda _: manager.tasks())
        add(task_requests.ListNames, lambda _: manager.database.names())
        add(task_requests.Show, lambda r: manager.task(r.name))
        add(task_requests.Stop, lambda r: manager.stop(r.name))
        add(task_requests.Send, app.prompts.send)
        add(task_requests.ClearPrompts, lambda r: app.prompts.clear(r.name))
        add(task_requests.SetTitle, lambda r: app.prompts.set_title(r.name, r.text))
        add_stream(task_requests.Wait, app.waiter.wait)
        add(task_requests.Remove, lambda r: app.cleanup.remove(r.name, force=r.force, with_branch=r.branch))
        add(task_requests.Collect, lambda r: app.cleanup.collect(dry_run=r.dry_run))
        add(task_requests.Publish, lambda r: ports.publish(manager, r.name, r.ports, remove=r.remove))
        add(task_requests.ListActivity, lambda r: list(one.activity) if (one := manager.runner(r.name)) else [])

        add(
            review_requests.Diff,
            lambda r: Text(
                partial(review.diff_with_commits if r.commits else review.diff, r.name, stat=r.stat, context=r.context)
            ),
        )
        add(review_requests.ShowRelease, lambda r: Text(partial(release.show_release, r.name, r.paths, r.caller.cwd)))
        add(review_requests.Release, lambda r: release.release(r.name, r.paths, r.exported))
        add(review_requests.Merge, review.merge)
        add(review_requests.PreviewMerge, partial(check.preview, manager))
        add_stream(review_requests.Check, partial(check.check, manager, app.cleanup))
        add(review_requests.Rebase, partial(rebase.rebase, manager))
        add(review_requests.Compare, lambda r: compare.compare(manager, r.names, app.forecast.refresh))
        add(review_requests.ShowPullRequest, partial(pull_request.show, manager))
        add(review_requests.OpenPullRequest, partial(pull_request.create, manager))
        add(review_requests.UpdateBranch, lambda r: review.update_branch(r.name))
        add(review_requests.Open, lambda r: review.open(r.name))
        add(review_requests.Sync, lambda r: sync.sync(manager, r.name, r.caller, r.others))

        add(review_requests.ListCheckpoints, lambda r: checkpoints.listing(r.name))
        add(review_requests.TakeCheckpoint, lambda r: checkpoints.take(r.name, r.label))
        add(
            review_requests.CheckpointDiff,
            lambda r: Text(partial(checkpoints.diff, r.name, r.number, r.since, stat=r.stat)),
        )
        add(review_requests.Rewind, lambda r: checkpoints.rewind(r.name, r.number))

        add(policy_requests.ShowPolicy, lambda r: policies.show(r.caller, r.profile))
        add(policy_requests.ListAgents, lambda r: policies.agents(r.caller))
        add(policy_requests.CheckPolicy, lambda r: policies.check(r.caller))
        add(policy_requests.TaskPolicy, subscriptions.policy)
        add(policy_requests.ShowUntrusted, lambda r: policies.untrusted(r.caller, of_devcontainer=r.devcontainer))
        add(policy_requests.Trust, lambda r: manager.database.trust(r.repository, r.digest))
        add(policy_requests.ExplainUrl, lambda r: policies.explain(r.caller, r.profile, r.method, r.url))
        add(policy_requests.ExplainPath, lambda r: policies.explain_path(r.caller, r.profile, r.path))
        add(policy_requests.ListApprovals, lambda _: app.approvals())
        add(policy_requests.Resolve, self._resolve)

        add_stream(task_requests.Watch, subscriptions.everything)
        add_stream(task_requests.WatchTask, subscriptions.task)
        add_stream(task_requests.WatchScreen, subscriptions.screen)

        add(policy_requests.AuditFiles, lambda r: auditor.files(r.name))
        add(policy_requests.AuditVerify, lambda r: auditor.verify(r.name))
        add(policy_requests.AuditRemove, lambda r: auditor.discard(r.name, manager.database.find(r.name)))
        add(policy_requests.ListAlerts, lambda r: alerts.listed(manager, r.name))
        add_stream(policy_requests.FollowAlerts, lambda client, r: alerts.follow(manager, client, r.name))

        add_stream(daemon_requests.Login, logins.sign_in)
        add(daemon_requests.Logout, logins.forget)
        add_stream(daemon_requests.Image, self._image)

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
        if isinstance(request, task_requests.Show | task_requests.ListTasks):
            await self.app.forecast.refresh(briefly=isinstance(request, task_requests.ListTasks))
        result = self._handlers[type(request)](client, request)
        result = await result if isinstance(result, Awaitable) else result
        return result if isinstance(result, Text) else _plain(result)

    def _image(self, client: Channel, request: daemon_requests.Image) -> object:
        from agentguard.daemon.api.images import Images  # the first `run` does not wait for it

        return Images(self.app.manager, client, request).answer()

    def _resolve(self, request: policy_requests.Resolve) -> object:
        by = request.by if request.process is None else f"{request.by}, process {request.process}"
        return self.app.manager.approvals.resolve(request.id, allow=request.allow, scope=request.scope, by=by)


def _plain(value: object) -> object:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.public() if isinstance(value, Task) else msgspec.to_builtins(value)
