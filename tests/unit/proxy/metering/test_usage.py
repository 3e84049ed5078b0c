"""Reading requests to models and their answers, and pricing them."""

import datetime
import json
import random

import msgspec
import pytest

from agentguard.policy.hosts import Target
from agentguard.policy.requests import RequestFacts
from agentguard.protocol.usage import ModelPrice, Tokens, Usage
from agentguard.proxy.metering import requests
from agentguard.proxy.metering.ledger import Entry
from agentguard.proxy.metering.responses import ResponseReader, UsageReport
from agentguard.util.money import dollars

from support import metered_model
from support.model import bedrock_event, server_sent_event

FORMATS = (metered_model.messages, metered_model.chat, metered_model.responses, metered_model.gemini)
AWS = b"application/vnd.amazon.eventstream"


def facts(path):
    return RequestFacts(Target("api.example.test", 443), True, ("POST",), path)


def read(body, content_type=b"", *, seed=0, whole=True):
    reader, sizes = ResponseReader(content_type, report := UsageReport()), random.Random(seed)
    while body:
        size = sizes.choice((1, 2, 7, 50, 4000))
        reader.feed(body[:size])
        body = body[size:]
    if whole:
        reader.end()
    return report


@pytest.mark.parametrize("answer", FORMATS)
def test_the_counts_do_not_depend_on_framing_or_on_where_reads_end(answer):
    whole, events = answer("m")
    stream = b"".join(map(server_sent_event, events))
    bodies = [
        (json.dumps(whole, indent=2).encode(), b""),
        (b": ping\n\n" + stream, b""),
        (stream.replace(b"\n", b"\r\n").replace(b"data: ", b"data:"), b""),
        (stream.replace(b"\n\n", b"\n"), b""),
        (b"".join(map(bedrock_event, events)), AWS),
    ]
    for seed in range(5):
        for body, kind in bodies:
            report = read(body, kind, seed=seed)
            assert (report.usage.tokens, report.model, report.is_final) == (Tokens(**metered_model.TOKENS), "m", True)


@pytest.mark.parametrize(
    ("answer", "tokens"),
    [
        ({"usage": {"input_tokens": 1, "iterations": [{"input_tokens": 9}, {"output_tokens": 2}]}}, Tokens(9, 2)),
        ({"usage": {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 15}}, Tokens(9, 6)),
        ({"usage": {"prompt_tokens": 9, "prompt_cache_hit_tokens": 4}}, Tokens(5, 0, 4)),
        ({"usage": {"input_tokens": 9, "input_tokens_details": {"cache_write_tokens": 4}}}, Tokens(5, 0, 0, 4)),
        ({"response": {"usageMetadata": {"promptTokenCount": 3}}}, Tokens(3)),
        ({"amazon-bedrock-invocationMetrics": {"inputTokenCount": 3, "outputTokenCount": 4}}, Tokens(3, 4)),
        ({"prompt_eval_count": 3, "eval_count": 4}, Tokens(3, 4)),
        ({"usage": {"input_tokens": -5, "output_tokens": "9", "iterations": 3, "cache_creation": 1}}, Tokens()),
        ({"usage": {"iterations": [{"input_tokens": float("nan"), "output_tokens": True}]}}, Tokens()),
        ({"usage": [1], "response": 2, "message": 3, "model": 4, "type": {}, "choices": 5}, Tokens()),
    ],
)
def test_each_providers_fields_and_odd_values(answer, tokens):
    assert read(json.dumps(answer).encode()).usage.tokens == tokens


def test_damaged_answers_raise_nothing():
    chance, events = random.Random(1), metered_model.messages("m")[1]
    for encode, kind in ((server_sent_event, b""), (bedrock_event, AWS)):
        for _ in range(200):
            body = bytearray(b"".join(map(encode, events)))
            for _ in range(3):
                body[chance.randrange(len(body))] = chance.choice(b'\0\n"{[]}:\xff')
            assert read(bytes(body), kind).usage.tokens.cache_write == 0


def test_an_answer_without_a_final_count_is_estimated_and_higher_under_a_budget():
    request = requests.read(facts("/v1/messages"), b'{"model": "m", "max_tokens": 900}'.ljust(400))
    begun = read(b"".join(map(server_sent_event, metered_model.messages("m")[1][:2])), whole=False)

    def tokens(entry, **given):
        return entry.usage(None, **{"seconds": 2, "has_budget": True, **given}).tokens

    assert tokens(Entry(request, False, begun), has_budget=False) == Tokens(1000, 8, 5000)
    assert tokens(Entry(request, False, begun)) == Tokens(1000, 500, 5000)
    assert tokens(Entry(request, False), seconds=60) == Tokens(100, 900)
    assert tokens(Entry(request, False, is_complete=True)) == Tokens(400, 500)
    assert tokens(Entry(request._replace(is_background=True), False), seconds=0) == Tokens(400, 900)


@pytest.mark.parametrize(
    ("body", "prompt", "output"),
    [
        ({"max_tokens": 10, "n": 3}, None, 30),
        ({"max_tokens": 10, "max_completion_tokens": 50}, None, 50),
        ({"max_tokens": 9, "stream_options": {"reasoning_summary_delivery": "early"}}, None, 9),
        ({"max_tokens": -1}, None, 128_000),
        ({"max_tokens": "5"}, 9000, 128_000),
        ({"previous_response_id": None, "input": 'a "file_id": 1'}, None, 128_000),
        ({"previous_response_id": "resp_1"}, 9000, 128_000),
        ({"messages": [{"source": {"type": "url", "url": "https://a.test/a.pdf"}}]}, 9000, 128_000),
    ],
)
def test_the_bounds_of_a_request(body, prompt, output):
    request = requests.read(facts("/v1/chat/completions"), text := json.dumps(body).encode())
    assert (request.max_prompt(9000), request.max_output) == (prompt or len(text), output)


def test_a_limit_on_output_counts_only_in_the_field_of_the_api_that_gets_it():
    fields = {
        ("/v1/messages", "/v1/chat/completions", "/models/m:streamRawPredict", "/model/m/invoke"): {"max_tokens": 14},
        ("/v1/responses",): {"max_output_tokens": 14},
        ("/models/m:generateContent",): {"generationConfig": {"maxOutputTokens": 14}},
        ("/model/m/converse", "/model/m/converse-stream", "/model/m/invoke"): {"inferenceConfig": {"maxTokens": 14}},
    }
    for own, body in fields.items():
        for path in ("/api/chat", *(path for some in fields for path in some)):
            most = requests.read(facts(path), json.dumps(body).encode()).max_output
            assert most == (14 if path in own else 128_000), (path, body)
    body = b'{"n": 0, "generationConfig": {"maxOutputTokens": 7, "candidateCount": 2}}'
    assert requests.read(facts("/models/m:generateContent"), body).max_output == 14


def test_asking_for_usage_keeps_all_else():
    body = b'{"n": 1.50, "stream_options": {"include_usage": false, "other": "x"}}'
    assert requests.asking_for_usage(body) == b'{"n":1.50,"stream_options":{"include_usage":true,"other":"x"}}'


def test_which_paths_are_a_models():
    for path in ("/v1/messages/", "/v1/%6dessages", "/V1//Chat/completions;a", "/v1internal:streamGenerateContent"):
        assert requests.is_model_path(facts(path)), path
    for path in ("/v1/messages/count_tokens", "/m/models/count-tokens:rawPredict", "/v1beta/models/m:countTokens"):
        assert not requests.may_be_model_path(facts(path)), path
        assert not requests.uncounted_api(facts(path)), path
    for path in ("/v1/batches", "/v1/images/generations", "/v1beta/models/m:batchGenerateContent", "/v1/realtime"):
        assert requests.uncounted_api(facts(path)), path
    assert not requests.uncounted_api(facts("/repos/a/b/contents/images/c.png"))
    arn = "/model/arn%3Aaws%3Abedrock%3Aus-east-1%3A1%3Ainference-profile%2Fus.anthropic.claude-v1%3A0/invoke"
    assert requests.read(facts(arn), b"{}").model == "us.anthropic.claude-v1:0"


def test_a_cost_is_that_of_genai_prices_and_within_the_greatest_cost():
    import genai_prices  # slow to load, and only this test needs it

    from agentguard.daemon.runners.price_table import look_up

    chance, noon = random.Random(2), datetime.datetime(2026, 11, 1, 12, tzinfo=datetime.UTC)
    for origin, model, variant in (
        ("https://api.anthropic.com", "claude-sonnet-4-5-20250929", {}),
        ("https://api.openai.com", "gpt-5.4", {"service_tier": "priority"}),
        ("https://api.openai.com", "gpt-5.4", {}),
        ("https://us-east5-aiplatform.googleapis.com", "claude-sonnet-4-5@20250929", {}),
        ("https://generativelanguage.googleapis.com", "gemini-2.5-pro", {}),
        ("https://bedrock-runtime.us-east-1.amazonaws.com", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", {}),
    ):
        price = msgspec.convert(look_up(origin, model, noon.date()), ModelPrice)
        for _ in range(10):
            tokens = Tokens(*(chance.randrange(150_000) for _ in range(4)))
            usage = Usage(tokens, tokens.cache_write // 2, 0, tuple(map("=".join, variant.items())))
            theirs = genai_prices.Usage(
                input_tokens=tokens.prompt,
                output_tokens=tokens.output,
                cache_read_tokens=tokens.cache_read,
                cache_write_tokens=tokens.cache_write,
                cache_write_1h_tokens=usage.cache_write_1h,
            )
            expected = genai_prices.calc_price(
                theirs, model, provider_api_url=origin, genai_request_timestamp=noon, price_context=variant
            )
            assert price.cost(usage) == pytest.approx(float(expected.total_price))
            assert price.cost(usage) <= price.greatest_cost(tokens.prompt, tokens.output, any_variant=bool(variant))
    gateway = "https://gateway.example.test"
    assert look_up(gateway, "anthropic/claude-sonnet-4-5", noon.date())["rates"][0]["output"] == 15
    assert look_up(gateway, "my-own", noon.date()) is None


def test_dollars():
    amounts = (0, 0.5, 0.0108, 0.000032, 0.0000001, 0.996, 1234.5)
    assert list(map(dollars, amounts)) == ["$0.00", "$0.50", "$0.0108", "$0.000032", "$0.00", "$1.00", "$1,234.50"]
