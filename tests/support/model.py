"""A mock model for four APIs: it asks for one tool call, then says that it is done.

The call is the shell command, or a tool whose name ends in `tool`. aider has no tools, and gets an edit.
"""

import base64
import json
import struct
import zlib

DONE = "The mock model is finished."
SUBJECT = "Do the work"
EDIT = f"work.txt\n```\nby the agent\n```\n\n{DONE}"
SHELLS = ("Bash", "bash", "run_shell_command")


class Model:
    def __init__(self, command, tool=None):
        self.command = command
        self.tool = tool
        self.results = []  # what the agent reported back

    def __call__(self, exchange):
        body = exchange.read()
        path = exchange.path.partition("?")[0]
        apis = {
            "/messages": self._messages,
            ":streamRawPredict": self._messages,  # Vertex AI
            "/responses": self._responses,
            "/chat/completions": self._chat,
            ":streamGenerateContent": self._gemini,
            ":generateContent": self._gemini_routing,
        }
        answer = next((answer for end, answer in apis.items() if path.endswith(end)), None)
        if path.endswith("/invoke-with-response-stream"):
            exchange.stream(map(bedrock_event, self._messages(json.loads(body))), "application/vnd.amazon.eventstream")
        elif path.endswith("/converse-stream"):
            events = self._converse(json.loads(body))
            exchange.stream((aws_message(one, kind) for kind, one in events), "application/vnd.amazon.eventstream")
        elif exchange.command != "POST" or not answer:
            exchange.reply("{}", 404)
        elif isinstance(events := answer(json.loads(body)), dict):
            exchange.reply(json.dumps(events), headers=[("Content-Type", "application/json")])
        else:
            exchange.stream(map(server_sent_event, events))

    def _call(self, results, names):
        """The tool to call and its arguments, if it is time for that."""
        self.results += results
        for name in () if results else names:
            if self.tool and name.endswith(self.tool):
                return name, {}
            if not self.tool and name in SHELLS:
                return name, {"command": self.command, "description": "Work"}
        return None

    def _messages(self, request):
        blocks = [block for m in request["messages"] if isinstance(m["content"], list) for block in m["content"]]
        results = [json.dumps(block["content"]) for block in blocks if block["type"] == "tool_result"]
        if call := self._call(results, [tool["name"] for tool in request.get("tools", ())]):
            block = {"type": "tool_use", "id": "toolu_1", "name": call[0], "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": DONE}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": request.get("model", "in-the-path"),
            "content": [],
        }
        return [
            {"type": "message_start", "message": {**message, "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {
                "type": "message_delta",
                "delta": {"stop_reason": "tool_use" if call else "end_turn"},
                "usage": usage,
            },
            {"type": "message_stop"},
        ]

    def _converse(self, request):
        blocks = [block for message in request["messages"] for block in message["content"]]
        results = [json.dumps(block["toolResult"]) for block in blocks if "toolResult" in block]
        tools = [
            tool["toolSpec"]["name"] for tool in request.get("toolConfig", {}).get("tools", ()) if "toolSpec" in tool
        ]
        first, call = {"contentBlockIndex": 0}, self._call(results, tools)
        yield "messageStart", {"role": "assistant"}
        if call:
            yield "contentBlockStart", {**first, "start": {"toolUse": {"toolUseId": "call_1", "name": call[0]}}}
        delta = {"toolUse": {"input": json.dumps(call[1])}} if call else {"text": DONE if tools else EDIT}
        yield "contentBlockDelta", {**first, "delta": delta}
        yield "contentBlockStop", first
        yield "messageStop", {"stopReason": "tool_use" if call else "end_turn"}
        yield (
            "metadata",
            {"usage": {"inputTokens": 1, "outputTokens": 1, "totalTokens": 2}, "metrics": {"latencyMs": 1}},
        )

    def _responses(self, request):
        results = [
            json.dumps(item["output"]) for item in request["input"] if item.get("type", "").endswith("call_output")
        ]
        self.results += results
        if results:
            item = {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": DONE}],
            }
        else:
            arguments = json.dumps({"cmd": self.command, "yield_time_ms": 30000})
            item = {
                "type": "function_call",
                "call_id": "call_1",
                "name": "exec_command",
                "arguments": arguments,
            }
            if self.tool:
                item |= {"namespace": "mcp__mine", "name": self.tool, "arguments": "{}"}
        usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
        return [
            {"type": "response.created", "response": {"id": "resp_1"}},
            {"type": "response.output_item.done", "output_index": 0, "item": {"id": "item_1", **item}},
            {"type": "response.completed", "response": {"id": "resp_1", "usage": usage}},
        ]

    def _chat(self, request):
        results = [json.dumps(message["content"]) for message in request["messages"] if message["role"] == "tool"]
        if call := self._call(results, [tool.get("function", {}).get("name", "") for tool in request.get("tools", ())]):
            function = {"name": call[0], "arguments": json.dumps(call[1])}
            message = {"tool_calls": [{"index": 0, "id": "call_1", "type": "function", "function": function}]}
        elif "tools" in request:
            message = {"content": DONE}
        else:
            message = {"content": SUBJECT if "commit message" in json.dumps(request["messages"][0]) else EDIT}
        message["role"] = "assistant"
        end = {"index": 0, "finish_reason": "tool_calls" if call else "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        reply = {"id": "chat_1", "created": 1, "model": request["model"], "usage": usage}
        if not request.get("stream"):
            return {**reply, "object": "chat.completion", "choices": [{**end, "message": message}]}
        choices = ({"index": 0, "delta": message}, {**end, "delta": {}})
        return [*({**reply, "object": "chat.completion.chunk", "choices": [one]} for one in choices), "[DONE]"]

    def _gemini(self, request):
        parts = [part for content in request["contents"] for part in content["parts"]]
        results = [json.dumps(part["functionResponse"]) for part in parts if "functionResponse" in part]
        names = [one["name"] for tool in request.get("tools", ()) for one in tool.get("functionDeclarations", ())]
        call = self._call(results, names)
        text = {"text": DONE if names else EDIT}
        return [_candidate({"functionCall": {"name": call[0], "args": call[1]}} if call else text)]

    def _gemini_routing(self, request):
        """Gemini CLI asks a small model which model to use, and who is to speak next."""
        verdict = {"reasoning": "", "model_choice": "flash", "next_speaker": "user"}
        return _candidate({"text": json.dumps({**verdict, "complexity_reasoning": "", "complexity_score": 1})})


def _candidate(part):
    usage = {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2}
    return {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": usage,
    }


def server_sent_event(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def bedrock_event(event):
    return aws_message({"bytes": base64.b64encode(json.dumps(event).encode()).decode()})


def aws_message(content, kind="chunk"):
    """A message of AWS's event stream encoding."""
    fields = {b":event-type": kind.encode(), b":message-type": b"event", b":content-type": b"application/json"}
    headers = b"".join(bytes([len(k)]) + k + struct.pack(">BH", 7, len(v)) + v for k, v in fields.items())
    payload = json.dumps(content).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))
