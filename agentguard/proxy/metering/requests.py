"""Recognizes a request to a model, and reads what bounds its cost."""

import re
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec

from agentguard.policy.requests import READINGS, RequestFacts, loosest
from agentguard.protocol.usage import MAX_COUNT, MAX_MODEL_NAME

DEFAULT_CONTEXT = 1_050_000  # tokens, for a model whose window the table of prices lacks
DEFAULT_OUTPUT = 128_000  # for a request that sets no limit; no model of the three providers writes more
TOOL_TOKENS = 100_000  # of input, allowed for what a provider's own tools add

_REWRITTEN_BYTES = 16 * 1024 * 1024

# Other services have paths that end like these too.
_MAYBE_MODEL = re.compile(r"/(messages|responses|completions|embeddings|api/chat|api/generate)\Z")
_MODEL = re.compile(
    r"(/v1/(messages|responses|completions)|/codex/responses|/responses/compact|/chat/completions"
    r"|/openai/deployments/[^/]+/(completions|embeddings)"
    r"|:(stream)?(generatecontent|rawpredict)|/model/.+/(invoke(-with-response-stream)?|converse(-stream)?))\Z"
)
_FREE = re.compile(r"/count-tokens:rawpredict\Z")
_MODEL_IN_PATH = re.compile(r"/models/([^/]+):\w+\Z|/model/(.+)/(?:invoke|converse)[\w-]*\Z")
# These are paid for, and their answers do not say how much.
_UNCOUNTED = re.compile(
    r"(?:/v1|/codex|/openai(?:/deployments/[^/]+)?)/(messages/batches|batches|images|audio|videos|fine_tuning|realtime"
    r"|threads(?=.*/runs)|evals(?=.*/runs)|complete|sessions|interactions)(?:/|\Z)"
    r"|/v1(?:alpha|beta)\d?/(?:.+/)?(interactions|cachedcontents|batchpredictionjobs|tuningjobs)\Z"
    r"|/models/[^/]+:((?:async)?batch\w+|predict\w*|embed\w+|generate\w+)\Z"
    r"|\A/(async-invoke|model-invocation-job)\Z|\A(?:/ws)?/google\.(?:ai|cloud)\.(generativelanguage|aiplatform)\."
)
# With one of these keys a prompt can have more tokens than its body has bytes. An escaped letter may hide one.
_REFERS_OUTSIDE = re.compile(
    rb'"(?:previous_response_id|conversation|prompt|cached_?[cC]ontent|file_?(?:id|url|[dD]ata)|inline_?[dD]ata'
    rb'|image_url|s3Location)"\s*:\s*(?![\snf])|"(?:base64|url|file|item_reference)"\s*[,}]|\\u00[5-7]'
)
_PROVIDER_TOOL = re.compile(
    rb'"type"\s*:\s*"(?:web_|code_|file_search|image_gen|mcp)|"(?:google_?[sS]earch|url_?[cC]ontext|mcp_servers)"\s*:'
)


class _Generation(msgspec.Struct):
    max_output_tokens: Any = None
    maxOutputTokens: Any = None
    maxTokens: Any = None
    candidate_count: Any = None
    candidateCount: Any = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Fields(msgspec.Struct):
    """The fields of a body that are read. The rest is skipped, and takes no memory."""

    type: str | None = None
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    background: bool | None = None
    service_tier: str | None = None
    speed: str | None = None
    n: float | None = None
    best_of: float | None = None
    max_tokens: float | None = None
    max_completion_tokens: float | None = None
    max_output_tokens: float | None = None
    generationConfig: _Generation | None = None
    generation_config: _Generation | None = None
    inferenceConfig: _Generation | None = None


class ModelRequest(NamedTuple):
    """What is known of a request to a model before it is sent."""

    origin: str  # https://HOST, by which its provider is known
    model: str  # empty if the request does not say, or cannot be read
    size: int = 0  # of its body, in bytes
    is_readable: bool = False
    refers_outside: bool = True  # to a stored conversation, a file or a URL
    has_provider_tools: bool = False
    max_output: int = DEFAULT_OUTPUT
    has_variant: bool = False  # it asks for a tier or a speed
    is_background: bool = False  # the model goes on after the answer
    omits_usage: bool = False  # a stream of Chat Completions that has not asked for it
    event: str = ""  # the type of a WebSocket's message

    def max_prompt(self, context_window: int | None) -> int:
        """Return the most tokens that its prompt can have. No token of a text is shorter than a byte."""
        window = context_window or DEFAULT_CONTEXT
        return (window if self.refers_outside else min(self.size, window)) + TOOL_TOKENS * self.has_provider_tools


def _readings(request: RequestFacts) -> list[str]:
    """Return the path as each kind of server would read it, in lower case."""
    return list(dict.fromkeys(reading(request.path).lower() for reading in READINGS))


def is_model_path(request: RequestFacts) -> bool:
    return any(_MODEL.search(path) and not _FREE.search(path) for path in _readings(request))


def may_be_model_path(request: RequestFacts) -> bool:
    return is_model_path(request) or any(map(_MAYBE_MODEL.search, _readings(request)))


def uncounted_api(request: RequestFacts) -> str | None:
    """Return the name of the API that a request goes to, if it is a paid one whose use cannot be counted."""
    found = next(filter(None, map(_UNCOUNTED.search, _readings(request))), None)
    return found[found.lastindex or 0][:MAX_MODEL_NAME] if found else None


def is_responses_path(request: RequestFacts) -> bool:
    return any(path.endswith("/responses") for path in _readings(request))


def origin_of(request: RequestFacts) -> str:
    return request._replace(path="").url


def model_name(value: object) -> str:
    """Return a model's name as it is stored and shown: printable, and of bounded length."""
    return re.sub(r"[^!-~]", "?", value[:MAX_MODEL_NAME]) if isinstance(value, str) else ""


def _greatest(*values: object) -> int:
    """Return the greatest of some numbers, or 0. Servers take one that is negative, or in quotes, in many ways."""
    given = [value for value in values if value is not None]
    numbers = [int(min(value, MAX_COUNT)) for value in given if isinstance(value, int | float) and value >= 1]
    return max(numbers, default=0) if len(numbers) == len(given) else 0


def _output_limit(path: str, fields: _Fields) -> int:
    """Return the limit that the API at this path obeys, or 0. A server may ignore the field of another API."""
    if path.endswith("generatecontent"):
        configs = [one for one in (fields.generationConfig, fields.generation_config) if one]
        each = [_greatest(one.maxOutputTokens, one.max_output_tokens) for one in configs]
        return max(each) if each and all(each) else 0
    inference = fields.inferenceConfig and fields.inferenceConfig.maxTokens
    if path.endswith(("/converse", "/converse-stream")):
        return _greatest(inference)
    if path.endswith("/responses"):
        return _greatest(fields.max_output_tokens)
    if path.endswith("/completions"):
        return _greatest(fields.max_tokens, fields.max_completion_tokens)
    if path.endswith(("/messages", "rawpredict")):
        return _greatest(fields.max_tokens)
    if path.endswith(("/invoke", "/invoke-with-response-stream")):  # Bedrock refuses a field that the model lacks
        return _greatest(fields.max_tokens, fields.max_completion_tokens, inference)
    return 0


def read(request: RequestFacts, body: bytes | None) -> ModelRequest:
    """Read a request or a WebSocket's message. `body` is None if it is too large, or cannot be decoded."""
    found = _MODEL_IN_PATH.search(unquote(request.path))
    # Bedrock also takes an ARN, which ends in the model's id.
    in_path = model_name((found[1] or found[2]).rpartition("/")[2]) if found else ""
    try:
        fields = msgspec.json.decode(body or b"", type=_Fields)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return ModelRequest(origin_of(request), in_path, len(body or b""))
    assert body is not None
    each = max(_output_limit(path, fields) or DEFAULT_OUTPUT for path in _readings(request))
    configs = [one for one in (fields.generationConfig, fields.generation_config) if one]
    counts = (fields.n, fields.best_of, *(n for one in configs for n in (one.candidateCount, one.candidate_count)))
    choices = max(1, *map(_greatest, counts))
    streams_chat = bool(fields.stream) and loosest(request.path).endswith("/completions")
    return ModelRequest(
        origin_of(request),
        in_path or model_name(fields.model),
        len(body),
        is_readable=True,
        refers_outside=bool(_REFERS_OUTSIDE.search(body)),
        has_provider_tools=bool(_PROVIDER_TOOL.search(body)),
        max_output=min(each * choices, MAX_COUNT),
        has_variant=bool(fields.service_tier or fields.speed),
        is_background=bool(fields.background),
        omits_usage=streams_chat and not (fields.stream_options and fields.stream_options.include_usage),
        event=fields.type or "",
    )


def asking_for_usage(body: bytes) -> bytes | None:
    """Return a readable body of Chat Completions with `stream_options.include_usage` set, unless it is too large."""
    if len(body) > _REWRITTEN_BYTES:
        return None
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        options = msgspec.json.decode(fields.get("stream_options", b"null"), type=dict[str, msgspec.Raw] | None) or {}
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return None
    return msgspec.json.encode({**fields, "stream_options": {**options, "include_usage": True}})
