"""The methods of `org.agentguard.Daemon1`. Each turns its arguments into a request, and the result into its reply."""

import base64
import json
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from agentguard.daemon.api.dbus import options as given
from agentguard.daemon.api.dbus.errors import TooLargeError
from agentguard.daemon.api.dispatch import Dispatcher, Text
from agentguard.errors import AgentGuardError, InvalidArgumentError
from agentguard.protocol import control, daemon_requests, policy_requests, review_requests, task_requests
from agentguard.protocol.control import Caller

# Escaping can make text four times as long, and a session bus takes messages of up to 128 MiB.
MAX_TEXT_BYTES = 16 * 1024 * 1024
_WAIT_SECONDS = 20  # D-Bus clients give up on a call after 25
_STATUS_KEYS = ("pid", "version", "active_tasks", "data_dir")
_OF_PULL_REQUEST = ("branch", "base", "remote", "title", "body", "draft", "program")

_Fields = dict[str, Any]
_Function = TypeVar("_Function", bound=Callable[..., Awaitable[Any]])


class Method(NamedTuple):
    """A D-Bus method: its input and output arguments, and its handler."""

    takes: dict[str, str]  # name -> signature
    gives: dict[str, str]
    function: Callable[..., Awaitable[Any]]


METHODS: dict[str, Method] = {}


def arguments(words: str) -> dict[str, str]:
    """Parse a list such as "s cwd, as argv" into a map from argument name to signature."""
    return {name: signature for signature, name in (one.split() for one in words.split(",") if one)}


def _method(name: str, takes: str = "", gives: str = "") -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        METHODS[name] = Method(arguments(takes), arguments(gives), function)
        return function

    return register


class MethodCall:
    """The handlers of the D-Bus methods, made anew for each call. `process` returns the caller's process id."""

    def __init__(self, dispatcher: Dispatcher, process: Callable[[], Awaitable[int | None]]) -> None:
        self._ask = dispatcher.dispatch
        self._data_dir = dispatcher.app.manager.data_dir
        self._process = process

    async def _repository(self, name: str) -> str:
        return str((await self._ask(task_requests.Show(name)))["repository"])

    async def _caller(self, cwd: str, options: _Fields, known: tuple[str, ...] = given.OF_CALLER) -> Caller:
        given.check(options, known)
        return given.caller(await self._process(), cwd, options)

    async def _text(self, request: control.Request, otherwise: str) -> tuple[str, _Fields]:
        text: Text = await self._ask(request)
        async with text.spooled(self._data_dir) as (notes, file):
            if os.fstat(file.fileno()).st_size > MAX_TEXT_BYTES:
                raise TooLargeError(f"the diff is over {MAX_TEXT_BYTES >> 20} MiB.", otherwise)
            return file.read().decode(errors="backslashreplace"), notes

    @_method("GetStatus", gives="a{sv} status")
    async def status(self) -> Any:
        status = await self._ask(daemon_requests.Status())
        return {**{key: status[key] for key in _STATUS_KEYS}, "command": [sys.executable, "-P", "-m", "agentguard"]}

    @_method("ListAgents", "a{sv} options", "aa{sv} agents")
    async def agents(self, options: _Fields) -> Any:
        return await self._ask(policy_requests.ListAgents(await self._caller("/", options)))

    @_method("ListTasks", gives="aa{sv} tasks")
    async def tasks(self) -> Any:
        return await self._ask(task_requests.ListTasks())

    @_method("GetTask", "s name", "a{sv} task")
    async def task(self, name: str) -> Any:
        return await self._ask(task_requests.Show(name))

    @_method("StartTask", "s cwd, as argv, a{sv} options", "s name")
    async def start(self, cwd: str, argv: list[str], options: _Fields) -> Any:
        request = given.request(await self._caller(cwd, options, given.OF_START), argv, options)
        return (await self._ask(task_requests.RunDetached(request, given.convert(options, control.Detached))))["name"]

    @_method("ResumeTask", "s name, as argv, a{sv} options")
    async def resume(self, name: str, argv: list[str], options: _Fields) -> None:
        caller = await self._caller(await self._repository(name), options, given.OF_RESUME)
        request = given.request(caller, argv, options)
        await self._ask(task_requests.ResumeDetached(name, request, given.convert(options, control.Detached)))

    @_method("StopTask", "s name")
    async def stop(self, name: str) -> None:
        await self._ask(task_requests.Stop(name))

    @_method("SendPrompt", "s name, s text, a{sv} options", "s delivery")
    async def send(self, name: str, text: str, options: _Fields) -> Any:
        caller = await self._caller(await self._repository(name), options, (*given.OF_CALLER, "rows", "columns"))
        return (await self._ask(task_requests.Send(name, text, caller, given.convert(options, control.Detached))))[
            "delivery"
        ]

    @_method("ClearPrompts", "s name")
    async def clear_prompts(self, name: str) -> None:
        await self._ask(task_requests.ClearPrompts(name))

    @_method("SetTitle", "s name, s text")
    async def set_title(self, name: str, text: str) -> None:
        await self._ask(task_requests.SetTitle(name, text))

    @_method("WaitForTasks", "as names, a{sv} options", "aa{sv} tasks, b timed_out")
    async def wait(self, names: list[str], options: _Fields) -> tuple[list[_Fields], bool]:
        given.check(options, ("any", "end", "timeout"))
        outcome = await self._ask(
            given.convert({"timeout": _WAIT_SECONDS, **options, "names": names}, task_requests.Wait)
        )
        return outcome["tasks"], outcome["timed_out"]

    @_method("RemoveTask", "s name, b force")
    async def remove(self, name: str, force: bool) -> None:
        await self._ask(task_requests.Remove(name, force))

    @_method("CollectTasks", "b dry_run", "a{sv} outcome")
    async def collect(self, dry_run: bool) -> Any:
        return await self._ask(task_requests.Collect(dry_run))

    @_method("ReadOutput", "s name, s cursor", "ay data, s next, b ended")
    async def read_output(self, name: str, cursor: str) -> tuple[bytes, str, bool]:
        piece = await self._ask(task_requests.ReadOutput(name, cursor))
        return base64.b64decode(piece["data"]), piece["next"], piece["ended"]

    @_method("GetTranscript", "s name", "s text")
    async def transcript(self, name: str) -> Any:
        return await self._ask(task_requests.Transcript(name))

    @_method("PublishPort", "s name, s ports, b remove", "a{sv} task")
    async def publish(self, name: str, ports: str, remove: bool) -> Any:
        return await self._ask(task_requests.Publish(name, ports, remove))

    @_method("SyncTask", "s name, a{sv} options", "a{sv} outcome")
    async def sync(self, name: str, options: _Fields) -> Any:
        return await self._ask(review_requests.Sync(name, await self._caller(await self._repository(name), options)))

    @_method("GetDiff", "s name", "s diff")
    async def diff(self, name: str) -> str:
        return (await self._text(review_requests.Diff(name), f"agentguard diff {name}"))[0]

    @_method("GetChanges", "s name", "a{sv} changes")
    async def changes(self, name: str) -> _Fields:
        stat, notes = await self._text(review_requests.Diff(name, stat=True), f"agentguard diff {name}")
        return {**notes, "stat": stat}

    @_method("UpdateBranch", "s name", "a{sv} task")
    async def update_branch(self, name: str) -> Any:
        return await self._ask(review_requests.UpdateBranch(name))

    @_method("GetReview", "s name, u context", "s diff, a{sv} notes")
    async def review(self, name: str, context: int) -> tuple[str, _Fields]:
        return await self._text(review_requests.Diff(name, context=context), f"agentguard diff {name}")

    @_method("OpenTask", "s name", "s path")
    async def open(self, name: str) -> Any:
        return await self._ask(review_requests.Open(name))

    @_method("ShowRelease", "s name, as paths", "s diff, a{sv} held, s token")
    async def show_release(self, name: str, paths: list[str]) -> tuple[str, _Fields, str]:
        request = review_requests.ShowRelease(name, paths, Caller(cwd=await self._repository(name), env={}))
        diff, notes = await self._text(request, f"agentguard release {name} PATH")
        return diff, notes["held"], json.dumps([notes["exported"], list(notes["held"])])

    @_method("Release", "s name, s token", "a{sv} task")
    async def release(self, name: str, token: str) -> Any:
        match _parsed(token):
            case [str(exported), [*paths]] if paths and all(isinstance(path, str) for path in paths):
                return await self._ask(review_requests.Release(name, paths, exported))
        raise InvalidArgumentError("that is no token.", "Pass the one that ShowRelease gave.")

    @_method("MergeTask", "s name, s how, a{sv} options", "a{sv} outcome")
    async def merge(self, name: str, how: str, options: _Fields) -> Any:
        caller = await self._caller_in_checkout(name, options, "message", "check")
        request = review_requests.Merge(name, caller, how, given.convert(options.get("message", ""), str) or None)
        if given.convert(options.get("check", False), bool):
            if not (outcome := await self._ask(review_requests.Check(name, caller)))["passed"]:
                raise AgentGuardError(f"{outcome['summary']} Nothing was merged.", f"See `agentguard check {name}`.")
            request.checked = outcome["tree"]
        return await self._ask(request)

    async def _caller_in_checkout(self, name: str, options: _Fields, *known: str) -> Caller:
        cwd = given.convert(options.get("cwd", await self._repository(name)), str)
        return await self._caller(cwd, options, (*given.OF_CALLER, "cwd", *known))

    @_method("PreviewMerge", "s name, a{sv} options", "a{sv} outcome")
    async def preview_merge(self, name: str, options: _Fields) -> Any:
        return await self._ask(review_requests.PreviewMerge(name, await self._caller_in_checkout(name, options)))

    @_method("CheckTask", "s name, as argv, a{sv} options", "a{sv} outcome")
    async def check(self, name: str, argv: list[str], options: _Fields) -> Any:
        return await self._ask(review_requests.Check(name, await self._caller_in_checkout(name, options), argv))

    @_method("RebaseTask", "s name, a{sv} options", "a{sv} outcome")
    async def rebase(self, name: str, options: _Fields) -> Any:
        return await self._ask(review_requests.Rebase(name, await self._caller_in_checkout(name, options)))

    @_method("CompareTasks", "as names", "aa{sv} tasks")
    async def compare(self, names: list[str]) -> Any:
        return await self._ask(review_requests.Compare(names))

    @_method("ExamineProject", "s cwd, a{sv} options", "a{sv} report")
    async def examine_project(self, cwd: str, options: _Fields) -> Any:
        caller = await self._caller(cwd, options, (*given.OF_CALLER, "profile", "backend"))
        chosen = (given.convert(options[key], str) if key in options else None for key in ("profile", "backend"))
        return await self._ask(daemon_requests.DoctorProject(caller, *chosen))

    async def _pull_request_fields(self, name: str, options: _Fields) -> _Fields:
        caller = await self._caller_in_checkout(name, options, *_OF_PULL_REQUEST)
        return {"name": name, "caller": caller, **{key: options[key] for key in _OF_PULL_REQUEST if key in options}}

    @_method("ShowPullRequest", "s name, a{sv} options", "a{sv} proposal")
    async def show_pull_request(self, name: str, options: _Fields) -> Any:
        return await self._ask(
            given.convert(await self._pull_request_fields(name, options), review_requests.ShowPullRequest)
        )

    @_method("OpenPullRequest", "s name, s token, a{sv} options", "a{sv} outcome")
    async def open_pull_request(self, name: str, token: str, options: _Fields) -> Any:
        fields = await self._pull_request_fields(name, options) | {"token": token}
        return await self._ask(given.convert(fields, review_requests.OpenPullRequest))

    @_method("ListCheckpoints", "s name", "aa{sv} checkpoints, s problem")
    async def checkpoints(self, name: str) -> tuple[list[_Fields], str]:
        found = await self._ask(review_requests.ListCheckpoints(name))
        return found["checkpoints"], found["problem"]

    @_method("TakeCheckpoint", "s name, s label", "a{sv} checkpoint")
    async def take_checkpoint(self, name: str, label: str) -> Any:
        return await self._ask(review_requests.TakeCheckpoint(name, label))

    @_method("RewindTask", "s name, u number", "a{sv} outcome")
    async def rewind(self, name: str, number: int) -> Any:
        return await self._ask(review_requests.Rewind(name, number))

    @_method("ListNetworkActivity", "s name", "aa{sv} activity")
    async def activity(self, name: str) -> Any:
        return await self._ask(task_requests.ListActivity(name))

    @_method("ListApprovals", gives="aa{sv} approvals")
    async def approvals(self) -> Any:
        return await self._ask(policy_requests.ListApprovals())

    @_method("Resolve", "s id, b allow, s scope")
    async def resolve(self, identifier: str, allow: bool, scope: str) -> None:
        await self._ask(policy_requests.Resolve(identifier, allow, scope or "once", by="D-Bus"))


def _parsed(token: str) -> Any:
    try:
        return json.loads(token)
    except (ValueError, RecursionError):
        return None
