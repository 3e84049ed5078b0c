"""Signatures from a derived key, compared with those that botocore makes from the secret."""

import datetime
import hashlib
import random
from urllib.parse import quote

import pytest
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from agentguard.credentials.cloud import sigv4

NOW = datetime.datetime(2026, 3, 9, 23, 59, 59, tzinfo=datetime.UTC)
NAMES = ("model", "a b", "arn:aws:bedrock/x", "é", "v1:0", "~", "+", "%41", ".", "..", "", "a", "a-", "A")


@pytest.mark.parametrize(("service", "signer"), [("bedrock", SigV4Auth), ("s3", S3SigV4Auth)])
def test_a_signature_is_that_of_botocore(service, signer):
    dice, scope = random.Random(4), f"eu-west-1/{service}"
    derived = {f"20260309/{scope}": sigv4.signing_key("secret", f"20260309/{scope}").hex()}
    for _ in range(200):
        token, body = dice.choice(("", "token/+=")), dice.randbytes(dice.randrange(3))
        path = "/" + "/".join(
            quote(name, safe=dice.choice(("", ":"))) for name in dice.choices(NAMES, k=dice.randrange(4))
        )
        pairs = ([quote(one, safe="") for one in dice.choices(NAMES, k=2)] for _ in range(dice.randrange(4)))
        target = f"{path}?{'&'.join(map('='.join, pairs))}".removesuffix("?")
        headers = [(b"Host", b"h.test"), (b"X-Amz-Meta", b"a   b"), (b"X-Amz-Date", b"old"), (b"Authorization", b"old")]
        keys, digest = sigv4.SigningKeys("AKID", token, derived), hashlib.sha256(body).hexdigest().encode()
        *signed, (_, authorization) = sigv4.sign(b"POST", target.encode(), headers, digest, keys, scope, NOW)
        request = AWSRequest("POST", f"https://h.test{target}", {k.decode(): v.decode() for k, v in signed}, body)
        request.context["timestamp"] = "20260309T235959Z"
        theirs = signer(Credentials("AKID", "secret", token), service, "eu-west-1")
        expected = theirs.signature(theirs.string_to_sign(request, theirs.canonical_request(request)), request)
        assert authorization.decode().endswith(f"Signature={expected}"), target
        assert b"old" not in dict(signed).values()
