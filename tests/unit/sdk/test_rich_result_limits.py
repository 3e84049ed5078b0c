"""What the SDK and the MCP server make of the rich results that a sandbox sends."""

import json

import pytest

from agentguard import CodeResult, RichResult
from agentguard.cli import mcp_results
from agentguard.sdk import rich_results


@pytest.mark.parametrize(
    ("form", "data"),
    [("png", "é"), ("png", "A"), ("jpeg", "AAAA"), ("json", "{"), ("json", "[" * 99 + "]" * 99), ("json", "[" * 10**5)],
    ids=range(6),
)
def test_a_format_that_is_not_what_it_claims_is_dropped_and_named(form, data):
    results, [line] = rich_results.decode([{"text": "kept", form: data}])
    assert (results, f"result's {form}" in line) == ([RichResult("kept")], True)


def test_json_can_be_serialized_again():
    [result], _ = rich_results.decode([{"json": '{"\\ud800": [NaN, 1e999, 1.5]}'}])
    assert result.json == {"?": [None, None, 1.5]}


def test_mcp_names_what_does_not_fit():
    results = [
        RichResult("large", png=bytes(mcp_results.MAX_IMAGE_BYTES + 1), html="x" * mcp_results.MAX_CHARACTERS, json=[]),
        *[RichResult("small", jpeg=b"\xff\xd8\xff")] * (mcp_results.MAX_IMAGES + 1),
    ]
    done = mcp_results.tool_result(CodeResult("", "", None, None, {}, [], False, False, False, results))
    first, second, *_, last = done.structured_content["results"]
    assert first == {"text": "large", "json": [], "left_out": ["png", "html"]}
    assert (done.content[second["image"]].mime_type, last["left_out"]) == ("image/jpeg", ["jpeg"])
    assert (len(done.content), json.loads(done.content[0].text)["truncated"]) == (1 + mcp_results.MAX_IMAGES, True)
