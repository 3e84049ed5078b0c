"""Mock providers with subscriptions. A refresh token can be spent once, and a refresh ends the access token."""

import base64
import json
import os
import threading
import time


def jwt(**claims):
    parts = (b'{"alg":"RS256"}', json.dumps(claims).encode(), os.urandom(32))
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


def claims_of(token):
    return json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))


def reply_json(exchange, value, status=200):
    exchange.reply(json.dumps(value), status, [("Content-Type", "application/json")])


class Account:
    token_path = ""

    def __init__(self, model):
        self.model = model
        self.lifetime = 8 * 3600
        self.access = self.refresh = None
        self.refreshes = 0
        self.reused = 0  # refresh tokens that were spent already
        self.before_refresh = lambda: None
        self.before_model = lambda: None
        self._lock = threading.Lock()

    def __call__(self, exchange):
        if exchange.path == self.token_path:
            request = json.loads(exchange.read())
            self.before_refresh()
            reply_json(exchange, *self._grant(request))
        elif exchange.headers.get("Authorization") != f"Bearer {self.access}":
            exchange.read()
            reply_json(exchange, {"type": "error", "error": {"type": "authentication_error", "message": "no"}}, 401)
        else:
            self.serve(exchange)

    def _grant(self, request):
        with self._lock:
            if request["grant_type"] == "authorization_code" and request["code"] == "right":
                return self.issue(), 200
            if request.get("refresh_token") == self.refresh:
                self.refreshes += 1
                return self.issue(), 200
            self.reused += "refresh_token" in request
            return {"error": {"code": "refresh_token_reused"}}, 401


class ChatGpt(Account):
    token_path = "/oauth/token"

    def issue(self, lifetime=None):
        account = {"chatgpt_plan_type": "plus", "chatgpt_account_id": "account-1", "chatgpt_user_id": "user-1"}
        claims = {"exp": int(time.time() + (lifetime or self.lifetime)), "https://api.openai.com/auth": account}
        self.access, self.refresh = jwt(**claims), "rt_" + os.urandom(24).hex()
        identity = jwt(email="ada@example.test", **claims)
        return {"id_token": identity, "access_token": self.access, "refresh_token": self.refresh}

    def serve(self, exchange):
        if exchange.headers.get("Upgrade"):
            exchange.reply("", 426)  # Codex then streams over plain HTTP
        elif exchange.path == "/backend-api/wham/accounts/check":
            routing = {"workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT"}
            reply_json(exchange, {"accounts": [{"id": "account-1", **routing}]})
        else:
            if exchange.command == "POST":
                self.before_model()
            self.model(exchange)


class Claude(Account):
    token_path = "/v1/oauth/token"

    def issue(self):
        self.access, self.refresh = (f"sk-ant-{kind}01-{os.urandom(24).hex()}" for kind in ("oat", "ort"))
        scope = "user:profile user:inference user:sessions:claude_code"
        return {"access_token": self.access, "refresh_token": self.refresh, "expires_in": self.lifetime, "scope": scope}

    def serve(self, exchange):
        if exchange.path == "/api/oauth/profile":
            account = {"uuid": "account-1", "email": "ada@example.test"}
            organization = {"uuid": "org-1", "organization_type": "claude_max"}
            reply_json(exchange, {"account": account, "organization": organization})
        elif exchange.path == "/api/oauth/claude_cli/roles":
            reply_json(exchange, {"organization_role": "admin"})
        else:
            self.model(exchange)
