"""`policy explain URL`: what the proxy would do with a request, and which line of which file says so."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from agentguard.credentials import injection
from agentguard.credentials.secrets import Secret
from agentguard.daemon.planning import proxy_config
from agentguard.errors import AgentGuardError
from agentguard.policy import requests
from agentguard.policy.hosts import parse_target
from agentguard.policy.load import Loaded
from agentguard.policy.network import is_private, private_address_refusal
from agentguard.policy.requests import RequestFacts
from agentguard.proxy.authorizer import NullObserver
from agentguard.proxy.context import ProxyContext
from agentguard.toolchains.index_finder import IndexFinder

_URL = re.compile(r"(?i:(https?)://)?([^/?#]+)([^?#]*)(?:[?#].*)?")


def _parse(method: str, url: str) -> RequestFacts:
    try:
        if not (match := _URL.fullmatch(url)):
            raise ValueError("it has no host")
        tls = (match[1] or "https").lower() == "https"
        target = parse_target(match[2], 443 if tls else 80)
    except ValueError as error:
        raise AgentGuardError(f"that is not a URL: {error}.", "Write it as https://example.com/path.") from None
    return RequestFacts(target, tls, (method.upper(),), quote(match[3] or "/", "%/:;@!$&'()*+,=\\", errors="replace"))


async def request(
    loaded: Loaded, env: Mapping[str, str], repo: str, data_dir: str, method: str, url: str
) -> dict[str, Any]:
    """Explain the proxy's verdict on a request. Every credential is assumed to exist, so no source is read."""
    asked, policy = _parse(method, url), loaded.policy
    target = asked.target
    secrets = {name: Secret(name, "", None, None) for name in policy.credentials}
    found = await asyncio.to_thread(
        proxy_config.gather, policy, secrets, env, repo=repo, data_dir=data_dir, remotes=(), placeholders={}
    )
    finder = IndexFinder.in_daemon(found.settings.packages) if found.settings.packages else None
    proxy = ProxyContext(found.settings.in_daemon(finder), NullObserver())
    await proxy.authorizer.name(target.host)
    verdict = proxy.rules.connection(target)
    if verdict.action == "allow" and proxy.intercepts(target):
        verdict = proxy.rules.request(asked)
    if verdict.action != "deny" and is_private(target) and not proxy.rules.route(target).named:
        verdict = private_address_refusal(target)
    carried = proxy.credentials(target) if asked.tls and verdict.action != "deny" else []
    return {
        "request": str(asked._replace(path=requests.normalised(asked.path))),
        "action": verdict.action,
        "reason": verdict.reason,
        "origin": loaded.origin_of(verdict.setting),
        "fix": "" if verdict.action == "allow" else verdict.fix,
        "opened": proxy.intercepts(target) or not asked.tls,
        "credentials": [secret.name for secret, credential in carried if injection.is_for(credential.only, asked)],
    }
