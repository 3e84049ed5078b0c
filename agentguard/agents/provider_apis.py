"""The requests by which an agent calls a model, for gateways, local servers and each cloud."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from agentguard.policy.providers import Cloud

_GOOGLE_CALLS = ("*:generateContent", "*:streamGenerateContent", "*:countTokens", "*:embedContent")
# The APIs of Anthropic, OpenAI and Google, below their version.
_POSTS = (
    *("messages", "messages/count_tokens", "chat/completions", "completions", "embeddings"),
    *("responses", "responses/compact", "responses/input_tokens", *(f"models/{one}" for one in _GOOGLE_CALLS)),
)
_GETS = ("models/**", "responses")  # the latter opens a WebSocket
# The APIs of Ollama and LM Studio, without what pulls, pushes, creates, loads or deletes a model.
_LOCAL_POSTS = ("api/chat", "api/generate", "api/embed", "api/show")
_LOCAL_GETS = ("api/tags", "api/version", "api/v0/models/**")
_BEDROCK_CALLS = ("invoke", "invoke-with-response-stream", "converse", "converse-stream", "count-tokens")
_VERTEX_CALLS = (*_GOOGLE_CALLS, "*:rawPredict", "*:streamRawPredict")


class ModelCall(NamedTuple):
    """A method, and a pattern for the paths that it may be used on."""

    method: str
    path: str


def cloud_url(cloud: Cloud, region: str) -> str:
    if cloud == "vertex":
        hosts = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
        return f"https://{hosts.get(region, f'{region}-aiplatform')}.googleapis.com"
    if cloud == "bedrock":
        return f"https://bedrock-runtime.{region}.amazonaws.com"
    return f"https://{cloud}.{region}.api.aws"


def bedrock_catalog(region: str) -> tuple[str, list[ModelCall]]:
    """Return the URL at which an agent finds out which models an account has, and the requests for that."""
    paths = ("/inference-profiles/**", "/foundation-models/**")
    return f"https://bedrock.{region}.amazonaws.com", [ModelCall("GET", path) for path in paths]


def model_calls(url: str, cloud: Cloud | None, projects: Sequence[str], *, local: bool) -> list[ModelCall]:
    """Return the model's requests below a base URL. A remote service may put names of its own before a call's."""
    base = urlsplit(url).path.rstrip("/")
    if cloud == "vertex":
        return list(_vertex(base, projects))
    # A model's name may be an ARN, which has slashes.
    calls = [ModelCall("POST", f"{base}/model/**/{one}") for one in _BEDROCK_CALLS if cloud == "bedrock"]
    root = base.removesuffix("/v1")
    for prefix in dict.fromkeys((base, f"{root}/v1*") if local else (f"{base}/**",)):
        calls += (ModelCall("POST", f"{prefix}/{one}") for one in _POSTS)
        calls += (ModelCall("GET", f"{prefix}/{one}") for one in _GETS)
    if not cloud:
        calls += (ModelCall("POST", f"{root}/{one}") for one in _LOCAL_POSTS)
        calls += (ModelCall("GET", f"{root}/{one}") for one in _LOCAL_GETS)
    return calls


def _vertex(base: str, projects: Sequence[str]) -> Iterator[ModelCall]:
    """Yield the calls of published models. With an API key the path names no project."""
    version = base if base.rpartition("/")[2].startswith("v1") else f"{base}/v1*"
    places = [f"{version}/projects/{project}/locations/*" for project in projects or ("*",)]
    for place in (*places, version, *([base] if base != version and base else ())):
        yield from (ModelCall("POST", f"{place}/publishers/*/models/{one}") for one in _VERTEX_CALLS)
    yield from (ModelCall("POST", f"{place}/endpoints/openapi/chat/completions") for place in places)
