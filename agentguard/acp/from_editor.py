"""The allowlist of what an agent learns from the editor: prompts, choices, and nothing of the editor's settings."""

from agentguard import __version__
from agentguard.acp import jsonrpc, markdown
from agentguard.acp.json_filters import (
    Shape,
    ShapeError,
    array,
    boolean,
    either,
    identifier,
    one_of,
    record,
    string,
    tagged,
)
from agentguard.acp.jsonrpc import Json, RpcError
from agentguard.acp.locations import Locations

PROTOCOL_VERSION = 1
IMPLEMENTATION = {"name": "agentguard", "version": __version__}

# Whatever the editor can do, the agent is told that it must use its own files and shell.
INITIALIZE = {
    "protocolVersion": PROTOCOL_VERSION,
    "clientCapabilities": {"fs": {"readTextFile": False, "writeTextFile": False}, "terminal": False},
    "clientInfo": IMPLEMENTATION,
}

SETTERS: dict[str, Shape] = {
    "session/set_mode": record({"modeId": identifier}),
    "session/set_model": record({"modelId": identifier}),
    "session/set_config_option": record(
        {"configId": identifier, "value": either(identifier, boolean)}, type=one_of("boolean")
    ),
}
_outcome = record({"outcome": tagged("outcome", selected=record({"optionId": identifier}))})
_block = tagged(
    "type",
    text=record({"text": string}),
    image=record({"data": string, "mimeType": string}),
    resource_link=record({"uri": string, "name": string}, mimeType=string, title=string, description=string),
    resource=record(
        {
            "resource": either(
                record({"uri": string, "text": string}, mimeType=string),
                record({"uri": string, "blob": string}, mimeType=string),
            )
        }
    ),
)


def permission_outcome(result: object) -> Json:
    """Return the user's answer to the agent's question. An error counts as a cancellation."""
    outcome: Json = either(_outcome, lambda _: {"outcome": {"outcome": "cancelled"}})(result)
    return outcome


def prompt(params: Json, locations: Locations, capabilities: Json) -> list[Json]:
    """Return a prompt's blocks in a form that the agent takes. Raise RpcError if one would be lost."""
    if not isinstance(blocks := params.get("prompt"), list):
        raise RpcError(jsonrpc.INVALID_PARAMS, "the prompt is not an array of content blocks.")
    return [_prompt_block(block, locations, capabilities) for block in blocks]


def _prompt_block(value: object, locations: Locations, capabilities: Json) -> Json:
    try:
        block: Json = _block(value)
    except ShapeError:
        raise RpcError(
            jsonrpc.INVALID_PARAMS, "a part of the prompt is no text, image or file.", "Send it without that part."
        ) from None
    resource = block.get("resource", block)
    if "uri" in resource:
        resource["uri"] = locations.uri_for_agent(resource["uri"])
    needs = {"image": "image", "resource": "embeddedContext"}.get(block["type"])
    if not needs or capabilities.get(needs):
        return block
    if "text" in resource:
        return {"type": "text", "text": f"{resource['uri']}\n{markdown.code_block(resource['text'])}"}
    raise RpcError(jsonrpc.INVALID_PARAMS, "this agent takes no image or binary file.", "Send the prompt without it.")


def left_out(params: Json) -> list[str]:
    """Describe what a request for a session names, and the task does not get."""
    kept = record({}, mcpServers=array(record({"name": string})), additionalDirectories=array(string))(params)
    lines = []
    if servers := ", ".join(one["name"] for one in kept.get("mcpServers", ())):
        lines.append(
            f"Left out the editor's MCP servers ({servers}): their settings may hold secrets, and they may act on "
            "this machine. Fix: name them in the agent's own settings."
        )
    lines += (
        f"Left out {path}: a task has one repository. Fix: --read {path}"
        for path in kept.get("additionalDirectories", ())
    )
    return lines
