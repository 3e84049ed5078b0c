"""The allowlist of what an agent may tell the editor. It does no I/O but to resolve links in a path.

Only `session/update` and `session/request_permission` pass, and the results of the editor's requests, without `_meta`.
"""

from typing import Any

from agentguard.acp import jsonrpc, markdown
from agentguard.acp.json_filters import (
    MAX_ITEMS,
    Shape,
    ShapeError,
    amount,
    array,
    boolean,
    count,
    either,
    identifier,
    matching,
    one_of,
    record,
    string,
    tagged,
)
from agentguard.acp.jsonrpc import Json, RpcError
from agentguard.acp.locations import Locations

_MAX_LABEL = 4096
_MAX_DEPTH = 16  # of a tool's raw input and output
_CHUNKS = ("user_message_chunk", "agent_message_chunk", "agent_thought_chunk")
_TOOL_KINDS = ("read", "edit", "delete", "move", "search", "execute", "think", "fetch", "switch_mode", "other")
_PERMISSION_KINDS = ("allow_once", "allow_always", "reject_once", "reject_always")
_STOP_REASONS = ("end_turn", "max_tokens", "max_turn_requests", "refusal", "cancelled")


def label(value: object) -> str:
    return markdown.inert(string(value)[:_MAX_LABEL])


def _choice(key: str) -> Shape:
    return record({key: identifier, "name": label}, description=label)


_option_group = record({"group": identifier, "name": label, "options": array(_choice("value"))})
_option = record({"id": identifier, "name": label}, description=label, category=identifier)
_option_value = tagged(
    "type",
    select=record({"currentValue": identifier, "options": array(either(_choice("value"), _option_group))}),
    boolean=record({"currentValue": boolean}),
)
_config_options = array(lambda value: _option(value) | _option_value(value))
_plan_entry = record(
    {
        "content": label,
        "priority": one_of("high", "medium", "low"),
        "status": one_of("pending", "in_progress", "completed"),
    }
)
_command = record({"name": matching(r"[\w$:./@ -]{1,256}"), "description": label}, input=record({"hint": label}))
_base64 = matching(r"[A-Za-z0-9+/=]*")

# The results of the editor's requests. That of `initialize` stays in the bridge, with its `authMethods`.
session_state = record(
    {},
    modes=record({"currentModeId": identifier, "availableModes": array(_choice("id"))}),
    models=record({"currentModelId": identifier, "availableModels": array(_choice("modelId"))}),
    configOptions=_config_options,
)
RESULTS: dict[str, Shape] = {
    "session/prompt": record({"stopReason": one_of(*_STOP_REASONS)}),
    "session/set_mode": lambda _: {},
    "session/set_model": lambda _: {},
    "session/set_config_option": record({"configOptions": _config_options}),
}
initialized = record(
    {"protocolVersion": count},
    agentCapabilities=record(
        {},
        loadSession=boolean,
        promptCapabilities=record({}, image=boolean, embeddedContext=boolean),
        sessionCapabilities=record({}, resume=record({})),
    ),
)
new_session = record({"sessionId": identifier})
_error = record({}, message=label, data=either(label, record({}, details=label, message=label)))


def error(value: object, agent: str) -> RpcError:
    """Return an agent's error as text. Its code does not pass, since one makes an editor offer a login."""
    fields = value if isinstance(value, dict) else {}
    kept = _error(fields)
    data = kept.get("data", {})
    said = ": ".join([kept.get("message", "an error"), *(data.values() if isinstance(data, dict) else [data])])
    fix = f"Give the editor its key in the environment, or sign in from a terminal: agentguard login {agent}"
    return RpcError(
        jsonrpc.INTERNAL_ERROR, f"{agent} says: {said}.", fix if fields.get("code") == jsonrpc.AUTH_REQUIRED else ""
    )


class AgentFilter:
    """Builds one session's messages to the editor from those of its agent."""

    def __init__(self, locations: Locations, agent: str) -> None:
        self._locations, self._agent = locations, agent
        self._markdown = markdown.MarkdownFilter(locations)
        self._last_chunk: Json = {}
        self._last_title = ("", "")  # a tool call's id and title

        def text(value: object) -> str:
            return self._markdown.whole(string(value))

        def block(of_text: Shape) -> Shape:
            uri = locations.uri_for_editor
            known = tagged(
                "type",
                text=record({"text": of_text}),
                image=record({"data": _base64, "mimeType": matching("image/(png|jpeg|gif|webp)")}),
                resource_link=record({"uri": uri, "name": label}, title=label, description=label),
                resource=record({"resource": record({"uri": uri, "text": text})}),
            )
            return either(known, _block_as_text)

        diff = record({"path": locations.path_for_editor, "newText": string}, oldText=string)
        tool_call: dict[str, Shape] = {
            "kind": one_of(*_TOOL_KINDS),
            "status": one_of("pending", "in_progress", "completed", "failed"),
            "content": array(
                either(tagged("type", content=record({"content": block(text)}), diff=diff), _diff_as_text)
            ),
            "locations": array(record({"path": locations.path_for_editor}, line=count)),
            "rawInput": self._raw,
            "rawOutput": self._raw,
        }
        tool_call_update = record({"toolCallId": identifier}, title=self._title, **tool_call)
        self._update = tagged(
            "sessionUpdate",
            **dict.fromkeys(_CHUNKS, record({"content": block(string)}, messageId=identifier)),
            tool_call=record({"toolCallId": identifier, "title": self._title}, **tool_call),
            tool_call_update=tool_call_update,
            plan=record({"entries": array(_plan_entry)}),
            available_commands_update=record({"availableCommands": array(_command)}),
            current_mode_update=record({"currentModeId": identifier}),
            config_option_update=record({"configOptions": _config_options}),
            session_info_update=record({}, title=label, updatedAt=matching(r"[0-9T:.+Z-]{1,40}")),
            usage_update=record(
                {"used": count, "size": count}, cost=record({"amount": amount, "currency": matching("[A-Z]{3}")})
            ),
        )
        option = record({"optionId": identifier, "name": label, "kind": one_of(*_PERMISSION_KINDS)})
        self._permission = record({"toolCall": tool_call_update, "options": array(option)})

    def updates(self, params: object) -> list[Json]:
        """Return the updates to send for a `session/update`. Raise ShapeError if it may not pass."""
        update = record({"update": self._update})(params)["update"]
        if "toolCallId" in update and "title" in update:
            self._last_title = update["toolCallId"], update["title"]
        if update["sessionUpdate"] not in _CHUNKS or update["content"]["type"] != "text":
            return [*self.flush(), update]
        text = update.pop("content")["text"]
        earlier = self.flush() if update != self._last_chunk else []
        self._last_chunk = update
        return [*earlier, *self._chunk(self._markdown.feed(text))]

    def flush(self) -> list[Json]:
        """Return the update with any text that has been held back."""
        return self._chunk(self._markdown.flush())

    def _chunk(self, text: str) -> list[Json]:
        return [{**self._last_chunk, "content": {"type": "text", "text": text}}] if text else []

    def permission(self, params: object) -> Json:
        """Return a `session/request_permission`, marked as the agent's own. Raise ShapeError if it may not pass."""
        kept: Json = self._permission(params)
        call, (last_id, last_title) = kept["toolCall"], self._last_title
        title = call.get("title") or (last_title if last_id == call["toolCallId"] else "may it use this tool?")
        call["title"] = f"{self._agent} asks: {title}"
        return kept

    def _title(self, value: object) -> str:
        return self._markdown.whole(label(value))

    def _raw(self, value: Any, depth: int = 0) -> Any:
        """Copy a tool's input or output, in which some editors look for a path."""
        if depth > _MAX_DEPTH:
            raise ShapeError
        if isinstance(value, dict):
            items = list(value.items())[:MAX_ITEMS]
            return {label(key): self._raw(item, depth + 1) for key, item in items if key != "_meta"}
        if isinstance(value, list):
            return [self._raw(item, depth + 1) for item in value[:MAX_ITEMS]]
        if isinstance(value, str) and value.startswith(f"{self._locations.worktree}/"):
            value = either(self._locations.path_for_editor, string)(value)
        return markdown.inert(value) if isinstance(value, str) else value


def _block_as_text(value: object) -> Json:
    """Name a content block that may not pass, such as a link to anything but a file in the worktree."""
    kept = record({"type": label}, uri=label, resource=record({"uri": label}))(value)
    uri = kept.get("resource", kept).get("uri")
    return {"type": "text", "text": f"\n{markdown.code_block(uri or 'not shown: ' + kept['type'])}\n"}


def _diff_as_text(value: object) -> Json:
    path = record({"type": one_of("diff"), "path": label})(value)["path"]
    text = f"A change in the sandbox, outside the task's files:\n{markdown.code_block(path)}"
    return {"type": "content", "content": {"type": "text", "text": text}}
