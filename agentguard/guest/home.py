"""Replaces private files in HOME atomically, also while the command runs."""

import os
import tempfile
from typing import Any

from agentguard.protocol.frames import BlockingChannel


def replace(link: BlockingChannel, request: dict[str, Any]) -> None:
    for name, content in request["files"].items():
        path = os.path.join(request["home"], name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=os.path.dirname(path), delete=False) as file:
            file.write(content.encode())
        os.replace(file.name, path)
    link.send_message(event="prepared")
