"""A mock model for both providers' APIs: it asks for one shell command, then says that it is done."""

import json

DONE = "The mock model is finished."


class Model:
    def __init__(self, command):
        self.command = command
        self.results = []  # what the agent reported back

    def __call__(self, exchange):
        body = exchange.read()
        path = exchange.path.partition("?")[0]
        answer = {"/v1/messages": self._messages, "/v1/responses": self._responses}.get(path)
        if exchange.command != "POST" or not answer:
            exchange.reply("{}", 404)
            return
        events = answer(json.loads(body))
        exchange.stream(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events)

    def _messages(self, request):
        blocks = [block for m in request["messages"] if isinstance(m["content"], list) for block in m["content"]]
        results = [json.dumps(block["content"]) for block in blocks if block["type"] == "tool_result"]
        self.results += results
        call = not results and any(tool["name"] == "Bash" for tool in request.get("tools", ()))
        if call:
            block = {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps({"command": self.command})}
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": DONE}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": request["model"],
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
        usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
        return [
            {"type": "response.created", "response": {"id": "resp_1"}},
            {"type": "response.output_item.done", "output_index": 0, "item": {"id": "item_1", **item}},
            {"type": "response.completed", "response": {"id": "resp_1", "usage": usage}},
        ]
