"""Mocks of the clouds' authentication, and the files by which a user is logged in. botocore checks each signature."""

import datetime
import hashlib
import json
import os
import re
import time
from urllib.parse import parse_qs

from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from support.user import secret, write

_AUTHORIZATION = r"AWS4-HMAC-SHA256 Credential=(\w+)/\d{8}/(.+)/(.+)/aws4_request, SignedHeaders=(.+), Signature=(\w+)"


class Aws:
    """Passes to `respond` the requests whose signature is right, and is also the portal of SSO."""

    def __init__(self, respond):
        self.respond, self.sessions, self.expired = respond, {}, set()
        self.accepted, self.rejected = [], []  # each the scope and the path
        self.sso_token = secret()

    def new_session(self, *, token=True):
        session = Credentials("ASIA" + os.urandom(8).hex().upper(), secret(), secret() + "/+=" if token else None)
        self.sessions[session.access_key] = session
        return session

    def portal(self, exchange):
        assert exchange.headers["x-amz-sso_bearer_token"] == self.sso_token
        session, expiration = self.new_session(), int(time.time() + 3600) * 1000
        keys = {"accessKeyId": session.access_key, "secretAccessKey": session.secret_key, "sessionToken": session.token}
        exchange.reply(json.dumps({"roleCredentials": {**keys, "expiration": expiration}}))

    def log_in(self, home, portal, *, hours=1):
        """Write what `aws sso login --profile work` leaves, and return the variables that lead to the portal."""
        write(
            home / ".aws/config",
            "[profile work]\nsso_session = corp\nsso_account_id = 111122223333\nsso_role_name = Developer\n"
            "region = eu-west-1\n[sso-session corp]\nsso_start_url = https://sso.corp.test\nsso_region = eu-west-1\n",
        )
        expires = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=hours)
        cached = json.dumps({"accessToken": self.sso_token, "expiresAt": f"{expires:%Y-%m-%dT%H:%M:%SZ}"})
        write(home / f".aws/sso/cache/{hashlib.sha1(b'corp').hexdigest()}.json", cached)
        return {"AWS_ENDPOINT_URL": f"http://{portal.address}"}

    def __call__(self, exchange):
        body = exchange.read()
        exchange.read = lambda: body
        found = re.fullmatch(_AUTHORIZATION, exchange.headers.get("Authorization", ""))
        if found and found[1] in self.expired:
            return exchange.reply("{}", 403, [("x-amzn-ErrorType", "ExpiredTokenException")])
        if found and self._verifies(exchange, body, *found.groups()):
            self.accepted.append((f"{found[2]}/{found[3]}", exchange.path))
            return self.respond(exchange)
        self.rejected.append(exchange.path)
        return self.refuse_signature(exchange)

    @staticmethod
    def refuse_signature(exchange):
        """Quote the request, as AWS does, and as S3 does again in hexadecimal."""
        quoted = " ".join(str(exchange.headers).split())
        return exchange.reply(json.dumps({"message": quoted, "CanonicalRequestBytes": quoted.encode().hex(" ")}), 403)

    def _verifies(self, exchange, body, access_key, region, service, names, signature):
        session, headers = self.sessions.get(access_key), exchange.headers
        required = {"host", *(name.lower() for name in headers if name.lower().startswith("x-amz-"))}
        if not session or headers["X-Amz-Security-Token"] != session.token or not required <= set(names.split(";")):
            return False
        if headers["X-Amz-Content-SHA256"] not in (None, "UNSIGNED-PAYLOAD", hashlib.sha256(body).hexdigest()):
            return False
        signed = {name: ",".join(headers.get_all(name)) for name in names.split(";")}
        request = AWSRequest(exchange.command, f"https://{headers['Host']}{exchange.path}", signed, body)
        request.context["timestamp"] = headers["X-Amz-Date"]
        signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(session, service, region)
        return signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request) == signature


class Google:
    """Passes to `respond` the requests that have one of its tokens, and is also the token service."""

    def __init__(self, respond):
        self.respond, self.tokens, self.rejected = respond, [], []

    def new_token(self):
        self.tokens.append("ya29." + secret())
        return self.tokens[-1]

    def token_service(self, exchange):
        assert "assertion" in parse_qs(exchange.read().decode())
        answer = json.dumps({"access_token": self.new_token(), "expires_in": 3600, "token_type": "Bearer"})
        exchange.reply(answer, headers=[("Content-Type", "application/json")])

    def log_in(self, home, token_service):
        """Write a service account's key, and return the variable that names it."""
        form = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        account = {
            "type": "service_account",
            "project_id": "project-of-the-account",
            "client_email": "agent@corp-project.iam.gserviceaccount.com",
            "private_key": rsa.generate_private_key(65537, 2048).private_bytes(*form).decode(),
            "token_uri": f"http://{token_service.address}/token",
        }
        return {"GOOGLE_APPLICATION_CREDENTIALS": str(write(home / "keys/account.json", json.dumps(account)))}

    def __call__(self, exchange):
        if exchange.headers["Authorization"] in [f"Bearer {token}" for token in self.tokens]:
            return self.respond(exchange)
        exchange.read()
        self.rejected.append(exchange.path)
        return exchange.reply("{}", 401)
