"""Reads the usage in a model's answer as it passes, in any of the providers' formats."""

import base64
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from agentguard.protocol.usage import Tokens, Usage
from agentguard.proxy import limits
from agentguard.proxy.metering.requests import model_name

LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.done")

_MAX_REPORTED = 10**10  # of one kind of token, in one request
_BYTES_A_TOKEN = 4
_TEXT_KEYS = ("text", "thinking", "partial_json", "content", "reasoning", "reasoning_content", "arguments", "delta")
_PARTS = ("delta", "choices", "message", "content", "candidates", "parts", "tool_calls", "function")
_EVENT_END = re.compile(rb"\r?\n\r?\n|\r\r")
_AWS_PRELUDE, _AWS_CHECKSUM = 12, 4


def estimated_tokens(size: int) -> int:
    """Estimate the tokens of a text from its size in bytes."""
    return -(-size // _BYTES_A_TOKEN)


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _count(table: dict[str, Any], *keys: str) -> int:
    """Return the first count that a table has under one of these keys. A dot leads into an inner table."""
    for key in keys:
        outer, _, name = key.rpartition(".")
        value = (_table(table.get(outer)) if outer else table).get(name)
        if type(value) in (int, float) and value and 0 < value < _MAX_REPORTED:
            return int(value)
    return 0


def _tokens(usage: dict[str, Any]) -> Tokens:
    """Convert any provider's table of usage. Anthropic and Bedrock leave cached tokens out of the input's count."""
    if steps := [one for one in usage.get("iterations") or () if isinstance(one, dict)]:
        return sum((_tokens({**one, "iterations": None}) for one in steps), Tokens())  # they include a compaction
    if "promptTokenCount" in usage or "totalTokenCount" in usage:
        cached = _count(usage, "cachedContentTokenCount")
        prompt = max(_count(usage, "promptTokenCount") - cached, 0) + _count(usage, "toolUsePromptTokenCount")
        return Tokens(prompt, _count(usage, "candidatesTokenCount") + _count(usage, "thoughtsTokenCount"), cached)
    if "prompt_tokens" in usage or "input_tokens_details" in usage:
        prompt = _count(usage, "prompt_tokens", "input_tokens")
        read = _count(
            usage,
            "prompt_tokens_details.cached_tokens",
            "input_tokens_details.cached_tokens",
            "prompt_cache_hit_tokens",
            "cache_read_input_tokens",
        )
        written = _count(
            usage,
            "prompt_tokens_details.cache_write_tokens",
            "input_tokens_details.cache_write_tokens",
            "cache_creation_input_tokens",
        )
        # Some servers have reasoning only in the total.
        output = max(_count(usage, "completion_tokens", "output_tokens"), _count(usage, "total_tokens") - prompt)
        return Tokens(max(prompt - read - written, 0), output, read, written)
    return Tokens(
        _count(usage, "input_tokens", "inputTokens", "inputTokenCount", "prompt_eval_count"),
        _count(usage, "output_tokens", "outputTokens", "outputTokenCount", "eval_count"),
        _count(usage, "cache_read_input_tokens", "cacheReadInputTokens", "cacheReadInputTokenCount"),
        _count(usage, "cache_creation_input_tokens", "cacheWriteInputTokens", "cacheWriteInputTokenCount"),
    )


def _text_length(value: object, depth: int = 0) -> int:
    """Return the length of the text that an event adds to the output."""
    if isinstance(value, list) and depth < 8:
        return sum(_text_length(item, depth + 1) for item in value)
    if not isinstance(value, dict) or depth >= 8:
        return 0
    own = sum(len(text) for key in _TEXT_KEYS if isinstance(text := value.get(key), str))
    return own + sum(_text_length(value[key], depth + 1) for key in _PARTS if key in value)


def parse(data: bytes | bytearray) -> list[dict[str, Any]]:
    """Return the objects of a JSON text: one, those of an array, or none."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return []
    return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, dict)]


class UsageReport:
    """What a server has said so far of one request's usage. A later count replaces an earlier one."""

    def __init__(self) -> None:
        self.model = ""
        self.is_final = False
        self.has_failed = False  # the server has ended the stream with an error
        self._fields: dict[str, Any] = {}
        self._is_provisional = False
        self._text = 0
        self._searches = 0

    @property
    def seen_output(self) -> int:
        """Estimate the tokens of the text that has passed."""
        return estimated_tokens(self._text)

    @property
    def usage(self) -> Usage:
        fields = self._fields
        return Usage(
            _tokens(fields),
            _count(fields, "cache_creation.ephemeral_1h_input_tokens"),
            _count(fields, "server_tool_use.web_search_requests") or self._searches,
            tuple(f"{key}={fields[key]}" for key in ("service_tier", "speed") if isinstance(fields.get(key), str)),
        )

    def add(self, event: dict[str, Any]) -> None:
        """Take in an event of a stream, or a whole answer."""
        kind = event.get("type")
        # Responses and Gemini Code Assist wrap theirs in `response`.
        inner = _table(event.get("message" if kind == "message_start" else "response")) or event
        self.model = model_name(inner.get("model") or inner.get("modelVersion")) or self.model
        self._text += _text_length(inner)
        self.has_failed |= kind in ("error", "response.failed") or bool(event.get("error"))
        usage = _table(inner.get("usage") or inner.get("usageMetadata") or _table(inner.get("x_groq")).get("usage"))
        if not usage and (self._is_provisional or not self._fields):
            usage = _table(event.get("amazon-bedrock-invocationMetrics"))
            self._fields = {} if usage else self._fields
        if "eval_count" in event:  # Ollama's own API
            usage = {key: event.get(key) for key in ("prompt_eval_count", "eval_count")}
        if not usage:
            return
        self._fields |= {key: value for key, value in usage.items() if value is not None}
        if not isinstance(self._fields.get("iterations"), list):
            self._fields.pop("iterations", None)
        if isinstance(inner.get("service_tier"), str):
            self._fields["service_tier"] = inner["service_tier"]
        if isinstance(output := inner.get("output"), list):
            self._searches = sum(_table(item).get("type") == "web_search_call" for item in output)
        self._is_provisional = kind in ("message_start", "response.created", "response.in_progress")
        self.is_final |= kind == "message_delta" or kind in LAST_EVENTS or event.get("choices") == []

    def end(self) -> None:
        """Note that the answer is complete, so that its last count stands."""
        self.is_final |= bool(self._fields) and not self._is_provisional


class ServerSentEvents:
    """Splits a stream into its events, each with the blank line that ends it."""

    def __init__(self) -> None:
        self._begun = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield the events that are now complete. One that is too long comes in pieces."""
        start, searched = 0, max(len(self._begun) - 3, 0)
        self._begun += data
        for end in [found.end() for found in _EVENT_END.finditer(self._begun, searched)]:
            yield bytes(self._begun[start:end])
            start = end
        del self._begun[:start]
        if len(self._begun) > limits.MODEL_EVENT_BYTES:
            yield self.flush()

    def flush(self) -> bytes:
        rest, self._begun = bytes(self._begun), bytearray()
        return rest


def event_data(event: bytes) -> list[dict[str, Any]]:
    """Return the objects in a server-sent event. Some servers leave out the blank line between two events."""
    lines = [line[5:] for line in event.splitlines() if line.startswith(b"data:")]
    return parse(b"\n".join(lines)) or [one for line in (lines if lines[1:] else ()) for one in parse(line)]


class ResponseReader:
    """Feeds a `UsageReport` from a body: JSON, lines of JSON, server-sent events, or AWS's event stream."""

    def __init__(self, content_type: bytes, report: UsageReport) -> None:
        self._report = report
        self._is_aws = content_type.startswith(b"application/vnd.amazon.eventstream")
        self._has_lines = b"ndjson" in content_type
        self._events: ServerSentEvents | None = None
        self._begun = bytearray()
        self._is_lost = False

    def feed(self, data: bytes) -> None:
        if self._is_lost:
            return
        if not (self._is_aws or self._events or self._begun):
            # By its first byte, since some servers name no content type.
            data = data.removeprefix(b"\xef\xbb\xbf").lstrip()
            self._events = ServerSentEvents() if data and data[0] not in b"{[" else None
        if self._events:
            events = [one for event in self._events.feed(data) for one in event_data(event)]
        else:
            self._begun += data
            events = list(self._aws_events()) if self._is_aws else []
            if self._has_lines and b"\n" in data:
                *lines, self._begun = self._begun.split(b"\n")
                events = [one for line in lines for one in parse(line)]
            self._is_lost |= len(self._begun) > limits.MODEL_EVENT_BYTES
        for event in events:
            self._report.add(event)

    def _aws_events(self) -> Iterator[dict[str, Any]]:
        """Yield each whole message's payload: a total length, the headers' length and a checksum come before it."""
        while len(self._begun) >= _AWS_PRELUDE and len(self._begun) >= (total := int.from_bytes(self._begun[:4])):
            if total < _AWS_PRELUDE + _AWS_CHECKSUM:
                self._is_lost = True
                return
            payload = self._begun[_AWS_PRELUDE + int.from_bytes(self._begun[4:8]) : total - _AWS_CHECKSUM]
            del self._begun[:total]
            for event in parse(payload):
                with contextlib.suppress(ValueError, TypeError):
                    yield from parse(base64.b64decode(event["bytes"])) if "bytes" in event else [event]

    def end(self) -> None:
        """Read the rest of a body that has come whole."""
        if not self._is_lost:
            for event in event_data(self._events.flush()) if self._events else parse(self._begun):
                self._report.add(event)
            self._report.end()
        self._begun = bytearray()
