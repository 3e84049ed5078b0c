"""A mock model for a conversation of many turns, which the prompts steer."""

import contextlib
import json
import re
import threading

from support.model import Model

_ORDER = re.compile(rb"%%(run|ask|hang) ([\w ./;-]*)%%")
QUESTION = "Which colour do you want?"
_OPTIONS = [{"label": "Red", "description": "Warm"}, {"label": "Blue", "description": "Cold"}]


class Conversation(Model):
    """Obeys each order in a prompt once: `%%run COMMAND%%`, `%%ask ID%%`, or `%%hang ID%%` until `release` is set."""

    def __init__(self):
        super().__init__("")
        self.release = threading.Event()
        self.hangs_always = self.hanging = False
        self.obeyed = []
        self.understands = {}  # from words in a prompt to the order that they stand for
        self.bodies = []
        self._turn = threading.local()

    def __call__(self, exchange):
        body = exchange.read()
        exchange.read = lambda: body
        self.bodies.append(body)
        meant = b"".join(order for words, order in self.understands.items() if words in body)
        orders = [order for order in _ORDER.findall(body + meant) if order not in self.obeyed]
        # An agent also asks for a title, with no tools.
        is_main = re.search(rb'"(Bash|bash|run_shell_command)"|file listing', body)
        is_main = is_main or (exchange.path.endswith("/responses") and b"json_schema" not in body)
        self._turn.order = order = orders[-1] if orders and is_main else None
        self.obeyed += [order] if order else []
        if self.hangs_always or (order and order[0] == b"hang"):
            self.hanging = True
            self.release.wait(120)
        with contextlib.suppress(OSError):  # the agent was interrupted
            super().__call__(exchange)

    def _call(self, results, names):
        verb, text = self._turn.order or (None, b"")
        if verb == b"ask":
            question = {"question": QUESTION, "header": "Colour", "options": _OPTIONS, "multiSelect": False}
            if name := next((one for one in names if one in ("AskUserQuestion", "question", "ask_user")), None):
                return name, {"questions": [question | ({"type": "choice"} if name == "ask_user" else {})]}
        self.command = text.decode()
        return super()._call([], names) if verb == b"run" else None

    def _numbered(self, events):
        text = re.sub(r'"(toolu|call|msg|item)_1"', rf'"\1_{len(self.bodies)}"', json.dumps(events))
        return json.loads(text)

    def _messages(self, request):
        return self._numbered(super()._messages(request))

    def _chat(self, request):
        return self._numbered(super()._chat(request))

    def _responses(self, request):
        answered = [] if self._call([], ["bash"]) else [{"type": "function_call_output", "output": ""}]
        return self._numbered(super()._responses({"input": answered}))
