"""Turns the result of code into an MCP tool's: images as image content, and the rest bounded for a model's context."""

import base64
import json
from dataclasses import asdict, dataclass
from typing import Any

from mcp.types import CallToolResult, ImageContent, TextContent

from agentguard.sdk.results import CodeError, CodeResult, CodeWarning, Variable

MAX_IMAGES = 10
MAX_IMAGE_BYTES = 3_750_000  # 5 MB in base64
MAX_CHARACTERS = 50_000  # of all the other formats of one call

_TEXT_FORMATS = ("text", "json", "markdown", "latex", "html", "svg")  # in the order in which they get room


@dataclass
class McpCodeResult:
    """A `CodeResult` as JSON. Each of `results` has its formats, `image` (a place in the content) and `left_out`."""

    stdout: str
    stderr: str
    value: str | None
    error: CodeError | None
    variables: dict[str, Variable]
    warnings: list[CodeWarning]
    truncated: bool
    timed_out: bool
    fresh: bool
    results: list[dict[str, Any]]


def tool_result(result: CodeResult) -> CallToolResult:
    images: list[ImageContent] = []
    shown: list[dict[str, Any]] = [{} for _ in result.results]
    for rich, fields in zip(result.results, shown, strict=True):
        form, image = ("png", rich.png) if rich.png else ("jpeg", rich.jpeg)
        if image and len(image) <= MAX_IMAGE_BYTES and len(images) < MAX_IMAGES:
            images.append(ImageContent(type="image", data=base64.b64encode(image).decode(), mime_type=f"image/{form}"))
            fields["image"] = len(images)
        elif image:
            fields["left_out"] = [form]
    room = MAX_CHARACTERS
    for form in _TEXT_FORMATS:
        for rich, fields in zip(result.results, shown, strict=True):
            if (data := getattr(rich, form)) is None:
                continue
            if (size := len(json.dumps(data, ensure_ascii=False))) <= room:
                fields[form], room = data, room - size
            else:
                fields.setdefault("left_out", []).append(form)
    truncated = result.truncated or any("left_out" in fields for fields in shown)
    structured = asdict(McpCodeResult(**{**vars(result), "results": shown, "truncated": truncated}))
    text = TextContent(type="text", text=json.dumps(structured, ensure_ascii=False))
    return CallToolResult(content=[text, *images], structured_content=structured)
