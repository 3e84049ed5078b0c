"""The editor's end of the bridge: it answers as an agent does, and keeps a task for each session."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable

from agentguard.acp import from_agent, from_editor, jsonrpc, launch, session_store
from agentguard.acp.jsonrpc import Editor, Id, Json, RpcError, RpcMessage
from agentguard.acp.session import Session
from agentguard.acp.session_store import StoredSession
from agentguard.client import connection
from agentguard.errors import AgentGuardError
from agentguard.protocol import frames

# No agent runs before there is a session, so this is the same for each. A prompt is adapted to its agent.
_INITIALIZED = {
    "protocolVersion": from_editor.PROTOCOL_VERSION,
    "agentInfo": from_editor.IMPLEMENTATION,
    "authMethods": [],
    "agentCapabilities": {
        "loadSession": True,
        "promptCapabilities": {"image": True, "embeddedContext": True},
        "sessionCapabilities": {"list": {}, "resume": {}, "close": {}},
    },
}


def _string(params: Json, key: str) -> str:
    if not isinstance(value := params.get(key), str):
        raise RpcError(jsonrpc.INVALID_PARAMS, f"the request has no {key}.")
    return value


def _cwd(params: Json) -> str:
    if not os.path.isabs(cwd := _string(params, "cwd")) or not os.path.isdir(cwd):
        raise RpcError(jsonrpc.INVALID_PARAMS, f"{cwd} is not the absolute path of a directory.", "Open a project.")
    return os.path.normpath(cwd)


class Bridge:
    """Serves one editor. Whatever waits for a task has a thread, so that a cancellation is always read."""

    def __init__(self, launcher: launch.TaskLauncher, editor: Editor) -> None:
        self._launcher, self._editor = launcher, editor
        self._lock = threading.RLock()
        self._sessions: dict[str, Session] = {}
        self._opening: set[Session] = set()  # new ones, whose ids the editor does not know yet
        self._deferred: dict[str, list[RpcMessage]] = {}  # for each session that is opening, what has come meanwhile

    def serve(self, fd: int) -> None:
        """Serve until the editor closes our input. Then stop the tasks."""
        lines = jsonrpc.LineSplitter(jsonrpc.MAX_EDITOR_BYTES)
        try:
            while data := os.read(fd, frames.CHUNK):
                for line in lines.feed(data):
                    self._take_line(line)
        finally:
            for session in {*self._opening, *self._sessions.values()}:
                self._stop(session)

    def _take_line(self, line: bytes | None) -> None:
        try:
            if line is None:
                limit = jsonrpc.MAX_EDITOR_BYTES // 2**20
                raise RpcError(jsonrpc.PARSE_ERROR, f"a message is over {limit} MiB.", "Attach less to the prompt.")
            self._take(jsonrpc.parse(line))
        except RpcError as failure:
            self._editor.fail(None, failure)

    def _take(self, message: RpcMessage) -> None:
        params = message.params if isinstance(message.params, dict) else {}
        with self._lock:
            if message.method is None:
                self._editor.take_response(message)
            elif (waiting := self._deferred.get(key := str(params.get("sessionId")))) is not None:
                waiting.append(message)
            elif message.id is not None:
                try:
                    self._request(message, message.id, message.method, params)
                except AgentGuardError as failure:
                    self._editor.fail(message.id, failure)
            elif message.method == "session/cancel" and (session := self._sessions.get(key)):
                session.cancel()

    def _request(self, message: RpcMessage, id: Id, method: str, params: Json) -> None:
        if method == "initialize":
            self._editor.answer(id, _INITIALIZED)
        elif method == "authenticate":  # some editors send it though no method is offered; the proxy has the key
            self._editor.answer(id, {})
        elif method == "session/new":
            self._in_thread(id, functools.partial(self._new, id, _cwd(params), params))
        elif method in ("session/load", "session/resume"):
            answer = functools.partial(self._editor.answer, id)
            self._reopen(id, _string(params, "sessionId"), params, answer, replay=method == "session/load")
        elif method == "session/list":
            self._in_thread(id, lambda: self._editor.answer(id, {"sessions": self._list(params.get("cwd"))}))
        elif method == "session/close":
            self._in_thread(id, functools.partial(self._close, id, self._sessions.pop(self._session(params).stored.id)))
        elif method not in from_agent.RESULTS:
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"{method[:80]} is not passed on to an agent in a task.")
        elif (session := self._session(params)).ended.is_set():
            then = functools.partial(self._pass_on_after_resume, session.stored.id, message)
            self._reopen(id, session.stored.id, {"cwd": session.editor_cwd}, then, replay=False)
        else:
            session.request(id, method, params)

    def _pass_on_after_resume(self, key: str, message: RpcMessage, state: Json) -> None:
        """Pass on the request for which a task was resumed. Its agent may now have another mode or model."""
        if modes := state.get("modes"):
            self._editor.update(key, {"sessionUpdate": "current_mode_update", "currentModeId": modes["currentModeId"]})
        if options := state.get("configOptions"):
            self._editor.update(key, {"sessionUpdate": "config_option_update", "configOptions": options})
        self._take(message)

    def _session(self, params: Json) -> Session:
        if session := self._sessions.get(key := _string(params, "sessionId")):
            return session
        raise RpcError(jsonrpc.RESOURCE_NOT_FOUND, f"the session {key[:100]} is not open.", "Load it, or start one.")

    def _in_thread(self, id: Id, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except AgentGuardError as failure:
                self._editor.fail(id, failure)
            except Exception as error:
                self._editor.fail(id, AgentGuardError(f"the bridge has failed: {error!r}.", "Please report this."))
                raise

        threading.Thread(target=run, daemon=True).start()

    def _new(self, id: Id, cwd: str, params: Json) -> None:
        launched = self._launcher.start(cwd)
        task = launched.task
        key = os.path.basename(task["directory"])
        stored = StoredSession(
            id=key, agent=self._launcher.agent, worktree=task["repository"], cwd=os.path.realpath(cwd)
        )
        session = Session(self._editor, launched, stored, cwd)
        session.notify(*from_editor.left_out(params))

        def on_open(state: Json) -> None:
            self._sessions[key] = session
            self._opening.discard(session)
            self._editor.answer(id, state | {"sessionId": key})

        self._opening.add(session)
        try:
            session.serve(on_open, replay=False)
        except AgentGuardError:
            self._opening.discard(session)
            launch.stop(stored.task, remove=True)  # or each of an editor's tries would leave a task
            raise

    def _reopen(self, id: Id, key: str, params: Json, then: Callable[[Json], None], *, replay: bool) -> None:
        """Resume a session's task, and call `then` when its agent has loaded the conversation."""
        cwd, stored = _cwd(params), session_store.load(key)
        if stored.agent != self._launcher.agent:
            raise AgentGuardError(f"{stored.task} is a session of {stored.agent}.", "Load it with that agent.")
        waiting = self._deferred.setdefault(key, [])

        def take_deferred(first: Callable[[], None]) -> None:
            with self._lock:
                if self._deferred.get(key) is waiting:
                    del self._deferred[key]
                    first()
                    for message in waiting:
                        self._take(message)

        def work() -> None:
            def on_open(state: Json) -> None:
                self._sessions[key] = session
                take_deferred(lambda: then(state))

            try:
                if (old := self._sessions.get(key)) and not old.ended.is_set():
                    launch.stop(stored.task, remove=False)
                session = Session(self._editor, self._launcher.resume(stored, cwd), stored, cwd)
                session.notify(*from_editor.left_out(params))
                session.serve(on_open, replay=replay)
            finally:
                take_deferred(lambda: None)

        self._in_thread(id, work)

    def _list(self, cwd: object) -> list[Json]:
        tasks = {os.path.basename(task["directory"]): task for task in connection.ask("list")}
        found = []
        for key in tasks.keys() & session_store.ids():
            with contextlib.suppress(AgentGuardError):
                stored, task = session_store.load(key), tasks[key]
                is_here = not isinstance(cwd, str) or os.path.realpath(cwd) == stored.cwd
                if is_here and stored.agent == self._launcher.agent and task["title"]:
                    title, time = f"{task['title']} ({stored.task})", task["ended"] or task["created"]
                    found.append({"sessionId": key, "cwd": stored.cwd, "title": title, "updatedAt": time})
        return sorted(found, key=lambda one: one["updatedAt"], reverse=True)

    def _close(self, id: Id, session: Session) -> None:
        self._stop(session)
        self._editor.answer(id, {})

    def _stop(self, session: Session) -> None:
        """Stop a session's task. An editor opens a session with each panel, so one that had no prompt is removed."""
        if not session.ended.is_set():
            launch.stop(session.stored.task, remove=not session.is_used)
