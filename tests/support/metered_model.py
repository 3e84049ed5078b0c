"""A mock model that reports the same known usage in the format of each provider."""

import base64
import gzip
import hashlib
import json
import threading

from wsproto.frame_protocol import FrameProtocol, Opcode

from support.model import aws_message, bedrock_event, server_sent_event

TOKENS = {"input": 1000, "output": 200, "cache_read": 5000, "cache_write": 0}
# Dollars for a million tokens, at which each request costs one dollar.
PRICES = 'prices = [{ model = "mock*", input = 500, output = 2000, cache_read = 20 }]'

_ANTHROPIC = {"input_tokens": 1000, "cache_read_input_tokens": 5000, "cache_creation_input_tokens": 0}
_CHAT = {"prompt_tokens": 6000, "completion_tokens": 200, "prompt_tokens_details": {"cached_tokens": 5000}}
_RESPONSES = {"input_tokens": 6000, "output_tokens": 200, "input_tokens_details": {"cached_tokens": 5000}}
_GEMINI = {"promptTokenCount": 5900, "toolUsePromptTokenCount": 100, "cachedContentTokenCount": 5000}
_CONVERSE = {"inputTokens": 1000, "outputTokens": 200, "cacheReadInputTokens": 5000, "totalTokens": 6200}


def messages(model):
    whole = {"type": "message", "model": model, "usage": {**_ANTHROPIC, "output_tokens": 200}}
    return whole, [
        {"type": "message_start", "message": {**whole, "usage": {**_ANTHROPIC, "output_tokens": 1}}},
        {"type": "content_block_delta", "delta": {"type": "text_delta", "text": 'é "usage": {"input_tokens": 7}'}},
        {"type": "message_delta", "usage": {"input_tokens": None, "output_tokens": 200}},
        {"type": "message_stop"},
    ]


def chat(model, *, include_usage=True):
    chunks = [{"model": model, "choices": [{"delta": {"content": "hello"}}], "usage": None}]
    last = [{"model": model, "choices": [], "usage": _CHAT}] if include_usage else []
    return {"model": model, "choices": [{"message": {"content": "hello"}}], "usage": _CHAT}, [*chunks, *last, "[DONE]"]


def responses(model):
    whole = {"id": "resp_1", "model": model, "usage": {**_RESPONSES, "total_tokens": 6200}}
    return whole, [
        {"type": "response.created", "response": {**whole, "usage": None}},
        {"type": "response.output_text.delta", "delta": "hello"},
        {"type": "response.completed", "response": whole},
    ]


def gemini(model):
    def chunk(output):
        usage = {**_GEMINI, "candidatesTokenCount": output, "thoughtsTokenCount": 50}
        return {"candidates": [{"content": {"parts": [{"text": "hi"}]}}], "usageMetadata": usage, "modelVersion": model}

    return chunk(150), [chunk(10), chunk(80), chunk(150)]


class MeteredModel:
    """`hold` in a request's body makes its answer stop after the first event, until `release` is set."""

    def __init__(self):
        self.release = threading.Event()
        self.requests = []
        self.rejects_stream_options = False

    def __call__(self, exchange):
        if exchange.command == "GET":
            return self._websocket(exchange)
        body = exchange.read()
        request = json.loads(gzip.decompress(body) if exchange.headers.get("Content-Encoding") else body)
        if self.rejects_stream_options and "stream_options" in request:
            return exchange.reply("unknown field", 422)
        self.requests.append(request)
        path, model = exchange.path.partition("?")[0], request.get("model", "mock")
        if path.endswith("/converse-stream"):
            events = [{"delta": {"text": "hi"}}, {"usage": _CONVERSE}]
            return exchange.stream(map(aws_message, events), "application/vnd.amazon.eventstream")
        if path.endswith("-with-response-stream"):
            return exchange.stream(map(bedrock_event, messages(model)[1]), "application/vnd.amazon.eventstream")
        if path.endswith("/converse"):
            whole, events = {"usage": _CONVERSE}, []
        elif path.endswith("/completions"):
            whole, events = chat(model, include_usage=request.get("stream_options", {}).get("include_usage"))
        else:
            whole, events = (gemini if "Content" in path else responses if "/responses" in path else messages)(model)
        if request.get("stream") or "alt=sse" in exchange.path:
            return exchange.stream(map(server_sent_event, self._held(events, request)))
        whole = events if ":streamGenerateContent" in path else whole
        return exchange.reply(json.dumps(whole, indent=1), headers=[("Content-Type", "application/json")])

    def _held(self, events, request):
        yield events[0]
        assert not request.get("hold") or self.release.wait(60)
        yield from events[1:]

    def _websocket(self, exchange):
        key = exchange.headers["Sec-WebSocket-Key"].encode() + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        exchange.send_response(101)
        exchange.send_header("Upgrade", "websocket")
        exchange.send_header("Connection", "Upgrade")
        exchange.send_header("Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key).digest()).decode())
        exchange.end_headers()
        exchange.close_connection, frames, text = True, FrameProtocol(client=False, extensions=[]), ""
        while data := exchange.rfile.read1():
            frames.receive_bytes(data)
            for frame in frames.received_frames():
                if frame.opcode == Opcode.CLOSE:
                    exchange.wfile.write(frames.close(1000))
                    return
                text += frame.payload if frame.opcode == Opcode.TEXT else ""
                if text and frame.message_finished:
                    self.requests.append(request := json.loads(text))
                    text = ""
                    for event in self._held(responses(request["model"])[1], request):
                        exchange.wfile.write(frames.send_data(json.dumps(event)))
