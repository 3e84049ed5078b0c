"""Read JSON with comments."""

import json
import random

from agentguard.agents import config_formats


def test_taking_comments_out_changes_no_json():
    rng = random.Random(4)
    for _ in range(2000):
        words = ["".join(rng.choices('/*",}]\\\n a', k=rng.randrange(8))) for _ in range(3)]
        document = {words[0]: words[1:]}
        assert config_formats.parse("a.json", f"/* \" */{json.dumps(document)[:-1]},}} // '".encode()) == document
