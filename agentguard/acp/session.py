"""One session of the editor's: a task, and a conversation with the agent in it."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable

from agentguard import paths
from agentguard.acp import from_agent, from_editor, jsonrpc, launch, report, session_store
from agentguard.acp.json_filters import Shape, ShapeError, either
from agentguard.acp.jsonrpc import Editor, Id, Json, RpcError, RpcMessage
from agentguard.acp.locations import Locations
from agentguard.acp.session_store import StoredSession
from agentguard.client import connection
from agentguard.errors import AgentGuardError
from agentguard.util import wording

_MAX_QUESTIONS = 32  # of the agent's, that the editor has not answered
_MAX_EARLY_UPDATES = 8  # before the editor knows the session's id
_MAX_REFUSALS = 16  # kinds of them that are reported


class Session:
    """Relays between the editor and one run of a task's agent. `serve` has a thread of its own."""

    def __init__(self, editor: Editor, launched: launch.Launched, stored: StoredSession, editor_cwd: str) -> None:
        self.stored, self.editor_cwd = stored, editor_cwd
        self.is_used = bool(stored.agent_session)
        self.ended = threading.Event()
        self._editor, self._process = editor, launched.process
        vetted = os.path.join(paths.data_dir(os.environ), "open", stored.task)
        self._locations = Locations(stored.worktree, stored.cwd, vetted, editor_cwd)
        self._filter = from_agent.AgentFilter(self._locations, stored.agent)
        self._has_title = bool(launched.task["title"])
        self._capabilities: Json = {}
        self._lock = threading.RLock()
        self._notices = list(launched.notices)  # they wait for a turn, since editors show nothing outside one
        self._unanswered: dict[Id, str] = {}  # the editor's requests, with their methods
        self._questions: set[object] = set()
        self._refused: set[str] = set()
        self._early: list[Json] = []
        self._is_open = self._replays = False
        self._failure: AgentGuardError | None = None

    # Opening and ending

    def serve(self, on_open: Callable[[Json], None], *, replay: bool) -> None:
        """Open the agent's session, call `on_open` with its modes and options, and relay until the task has ended.

        Raise AgentGuardError if it never opened. With `replay`, the editor is sent the earlier conversation.
        """
        self._replays = replay
        self._process.request("initialize", from_editor.INITIALIZE, functools.partial(self._on_initialized, on_open))
        failure = AgentGuardError("the bridge has failed.", "See the editor's log, and please report this.")
        try:
            for message in self._process.messages(self._on_approval):
                if isinstance(message, RpcError):
                    self._refuse(message.message.removesuffix("."))
                else:
                    self._take(message)
            failure = self._ending()
        except AgentGuardError as error:
            failure = error
        finally:
            with self._lock:
                self._failure = failure
                self.ended.set()
                self._process.close()  # its runner then stops a task that still runs
                for id in self._unanswered:
                    self._editor.fail(id, failure)
        if not self._is_open:
            raise failure

    def _ending(self) -> AgentGuardError:
        task, name = self._process.result or {}, self.stored.task
        ending = wording.ENDINGS.get(task.get("ended_by") or "", f"exited with status {task.get('exit_code')}")
        said = from_agent.label(self._process.stderr.decode(errors="replace").strip())
        fix = f"Its work is kept: agentguard show {name}. The next prompt resumes it." if self._is_open else ""
        return AgentGuardError(f"{name} {ending}." + (f" Its last error output: {said}" if said else ""), fix)

    def _result(self, response: RpcMessage, shape: Shape) -> Json:
        if response.error is not None:
            raise from_agent.error(response.error, self.stored.agent)
        try:
            result: Json = shape({} if response.result is None else response.result)
        except ShapeError:
            raise AgentGuardError(f"the answer of {self.stored.agent} does not fit the protocol.") from None
        return result

    def _on_initialized(self, on_open: Callable[[Json], None], response: RpcMessage) -> None:
        result = self._result(response, from_agent.initialized)
        if (version := result["protocolVersion"]) != from_editor.PROTOCOL_VERSION:
            raise AgentGuardError(f"{self.stored.agent} speaks version {version} of ACP, and the bridge version 1.")
        self._capabilities = can = result.get("agentCapabilities", {})
        if self.stored.agent_session and (can.get("loadSession") or "resume" in can.get("sessionCapabilities", {})):
            params = {"sessionId": self.stored.agent_session, "cwd": self.stored.cwd, "mcpServers": []}
            method = "session/load" if can.get("loadSession") else "session/resume"
            self._process.request(method, params, functools.partial(self._on_loaded, on_open))
        else:
            self._begin(on_open, "it cannot load one")

    def _on_loaded(self, on_open: Callable[[Json], None], response: RpcMessage) -> None:
        try:
            state = self._result(response, from_agent.session_state)
        except AgentGuardError as failure:
            self._begin(on_open, failure.message.removesuffix("."))
        else:
            self._open(on_open, state)

    def _begin(self, on_open: Callable[[Json], None], why: str) -> None:
        def on_response(response: RpcMessage) -> None:
            self.stored.agent_session = self._result(response, from_agent.new_session)["sessionId"]
            session_store.save(self.stored)
            self._open(on_open, self._result(response, from_agent.session_state))

        if self.stored.agent_session:
            self.notify(f"The task has its files, but the agent begins a new conversation ({why}).")
        self._replays = False
        self._process.request("session/new", {"cwd": self.stored.cwd, "mcpServers": []}, on_response)

    def _open(self, on_open: Callable[[Json], None], state: Json) -> None:
        self._send_updates(self._filter.flush())
        self._is_open = True
        self._report_activity()
        on_open(state)
        self._send_updates(self._early)

    # From the editor

    def request(self, id: Id, method: str, params: Json) -> None:
        """Pass a prompt or a setting on. Raise AgentGuardError if it cannot be."""
        if is_prompt := method == "session/prompt":
            can = self._capabilities.get("promptCapabilities", {})
            kept = {"prompt": from_editor.prompt(params, self._locations, can)}
            self._set_title(kept["prompt"])
        else:
            try:
                kept = from_editor.SETTERS[method](params)
            except ShapeError:
                raise RpcError(jsonrpc.INVALID_PARAMS, f"the parameters of {method} are not valid.") from None
        with self._lock:
            if self._failure:
                raise self._failure
            self._unanswered[id] = method
            if is_prompt:
                self.is_used = True
                self.notify()
                self._report_activity()
            on_response = functools.partial(self._on_response, id, method)
            self._process.request(method, kept | {"sessionId": self.stored.agent_session}, on_response)

    def _set_title(self, blocks: list[Json]) -> None:
        if not self._has_title and (text := next((one["text"] for one in blocks if one.get("text", "").strip()), "")):
            self._has_title = True
            with contextlib.suppress(AgentGuardError):
                connection.ask("set-title", name=self.stored.task, text=text.strip()[:1000])

    def cancel(self) -> None:
        with self._lock:
            if not self.ended.is_set():
                self._process.send(method="session/cancel", params={"sessionId": self.stored.agent_session})

    # From the agent

    def _on_response(self, id: Id, method: str, response: RpcMessage) -> None:
        if method == "session/prompt":
            self._send_updates([*self._filter.flush(), report.end_of_turn(self.stored.task)])
        with self._lock:
            self._unanswered.pop(id, None)
            self._report_activity()
        try:
            self._editor.answer(id, self._result(response, from_agent.RESULTS[method]))
        except AgentGuardError as failure:
            self._editor.fail(id, failure)

    def _take(self, message: RpcMessage) -> None:
        if message.method == "session/update" and message.id is None:
            # An update of a kind that the bridge does not know asks nothing of the editor, so it is no news.
            self._send_updates(either(self._filter.updates, lambda _: [])(message.params))
        elif message.id is None:
            pass
        elif message.method == "session/request_permission":
            self._ask(message.id, message.params)
        else:
            error = {"code": jsonrpc.METHOD_NOT_FOUND, "message": "agentguard does not pass this on to the editor."}
            self._process.send(id=message.id, error=error)
            self._refuse(f"it has asked for {str(message.method)[:80]}")

    def _send_updates(self, updates: list[Json]) -> None:
        for update in updates:
            if self._is_open or self._replays:
                self._editor.update(self.stored.id, update)
            elif update["sessionUpdate"] == "available_commands_update" and len(self._early) < _MAX_EARLY_UPDATES:
                self._early.append(update)

    def _ask(self, id: Id, params: object) -> None:
        """Pass on a question of the agent's own. The answer goes to the agent alone, and so allows nothing outside."""
        token = object()

        def on_response(response: RpcMessage) -> None:
            with self._lock:
                self._questions.discard(token)
                if not self.ended.is_set():
                    self._report_activity()
                    self._process.send(id=id, result=from_editor.permission_outcome(response.result))

        question = either(self._filter.permission, lambda _: None)(params)
        if not question or not self._is_open or len(self._questions) >= _MAX_QUESTIONS:
            self._process.send(id=id, result=from_editor.permission_outcome(None))
            self._refuse("a question is malformed, too early, or one too many")
            return
        self._send_updates(self._filter.flush())
        with self._lock:
            self._questions.add(token)
            self._report_activity()
        self._editor.request("session/request_permission", question | {"sessionId": self.stored.id}, on_response)

    # From the bridge

    def _on_approval(self) -> None:
        """Say that the task waits. The question is not put here, where the agent could put the same."""
        self.notify(f"{self.stored.task} waits for your answer. See: agentguard approvals")

    def _refuse(self, what: str) -> None:
        if what not in self._refused and len(self._refused) < _MAX_REFUSALS:
            self._refused.add(what)
            self.notify(f"Not passed on from {self.stored.agent}: {what}.")

    def notify(self, *notices: str) -> None:
        """Show notices, now if a turn is under way, or else at the start of the next."""
        with self._lock:
            self._notices += (one for one in notices if one not in self._notices)
            if "session/prompt" in self._unanswered.values():
                while self._notices:
                    self._editor.update(self.stored.id, report.update(self._notices.pop(0)))

    def _report_activity(self) -> None:
        is_working = "session/prompt" in self._unanswered.values()
        activity = "asking" if self._questions else "working" if is_working else "idle"
        self._process.tell_runner(op="activity", activity=activity)
