"""Gathers a task's secrets, and selects the one key or login that its agent will use."""

import asyncio
import functools
import io
from collections.abc import Mapping

import msgspec

from agentguard.credentials import agent_keys, secrets
from agentguard.credentials.cloud.aws import AwsChain
from agentguard.credentials.cloud.google import GoogleChain
from agentguard.credentials.logins import claude, codex
from agentguard.credentials.secrets import Secret
from agentguard.credentials.sources import Kinds, SecretNotFoundError, Source
from agentguard.errors import AgentGuardError
from agentguard.policy.hosts import Target
from agentguard.policy.network import NetworkRules
from agentguard.policy.schema import Policy
from agentguard.proxy.authorizer import NullObserver
from agentguard.proxy.context import ProxyContext, ProxySettings
from agentguard.proxy.tls.ca_bundle import TrustStore
from agentguard.proxy.upstream_proxy import Upstreams

_MAX_ANSWER = 1 << 18

WITHIN_REACH = "The access token of Claude Code's own login is within the task's reach. Its refresh token is not."


def _post(policy: Policy, env: Mapping[str, str], target: Target, path: str, body: bytes) -> tuple[int, bytes]:
    """POST JSON by the route that the task's own connections take. Blocks; call it in a thread with no event loop."""
    trust = TrustStore(policy.network.extra_ca, (), env, intercepts=False)
    settings = ProxySettings(policy, {}, trust, Upstreams(policy.network, env), None, ())
    headers, out = [(b"Content-Type", b"application/json")], io.BytesIO()
    status = asyncio.run(
        ProxyContext(settings, NullObserver()).fetch(target, True, path, headers, body, out, _MAX_ANSWER)
    )
    return status, out.getvalue()


def source_kinds(policy: Policy, *, refresh: bool) -> Kinds:
    def find(name: str, env: Mapping[str, str]) -> Source:
        if name == "codex":
            may = refresh and not NetworkRules(policy.network, {}).denies(codex.ISSUER)
            return codex.Subscription(env, functools.partial(_post, policy, env) if may else None)
        if name not in (simple := {"codex-key": codex.StoredKey, "claude": claude.ExposedToken}):
            raise SecretNotFoundError(
                f"there is no source login:{name}", "Name login:claude, login:codex or login:codex-key"
            )
        return simple[name](env)

    kinds: Kinds = {"login": find, "aws": AwsChain, "google": GoogleChain}
    return {**kinds, "agent": functools.partial(agent_keys.find, kinds)}


def gather(
    policy: Policy, env: Mapping[str, str], placeholders: Mapping[str, str], *, refresh: bool = True
) -> tuple[dict[str, Secret], list[str]]:
    """Return the task's secrets and notices, as `secrets.gather` does. Blocks.

    A subscription is used only where the agent has no key, and a resumed task authenticates the way that it began.
    """
    kinds = source_kinds(policy, refresh=refresh)
    ways = {name: policy.credentials[name] for name in policy.agent.keys if name in policy.credentials}
    logins = [name for name in ways if _is_login(policy, name)]
    began_with_login = any(name in placeholders for name in logins)
    others = {
        name: one for name, one in policy.credentials.items() if name not in (ways if began_with_login else logins)
    }
    found, notices = secrets.gather(msgspec.structs.replace(policy, credentials=others), env, placeholders, kinds)
    missing = []
    for name in logins if began_with_login or not placeholders else ():
        for text in policy.credentials[name].sources:
            try:
                if found.keys().isdisjoint(ways):
                    found[name] = secrets.read(name, text, env, placeholders.get(name), kinds)
            except SecretNotFoundError as error:
                missing.append(error)
    if ways and found.keys().isdisjoint(ways) and not any(one.required is False for one in ways.values()):
        raise _no_way_in(policy, [name for name in ways if name in others], missing)
    if any(isinstance(secret.source, claude.ExposedToken) for secret in found.values()):
        notices.append(WITHIN_REACH)
    return found, notices


def without_agent_keys(policy: Policy) -> Policy:
    others = {name: one for name, one in policy.credentials.items() if name not in policy.agent.keys}
    return msgspec.structs.replace(policy, credentials=others)


def _is_login(policy: Policy, name: str) -> bool:
    return all(text.startswith("login:") for text in policy.credentials[name].sources)


def _no_way_in(policy: Policy, keys: list[str], logins: list[SecretNotFoundError]) -> AgentGuardError:
    """Build the error for an agent with no key or login, naming what was tried and each fix."""
    firsts = [policy.credentials[name].sources[0] for name in keys]
    variables = [text.removeprefix("env:") for text in firsts if text.startswith("env:")]
    tried = [error.why for error in logins]
    ways = [f"{error.fix} to use a subscription." for error in logins]
    if variables:
        tried.append(f"none of {', '.join(variables)} is set" if variables[1:] else f"{variables[0]} is not set")
        ways.append(f"{'Or ' * bool(ways)}export {variables[0]}=...{' or another of them' * bool(variables[1:])}.")
    # Not read again for the reason: a command may ask for a password.
    tried += (
        f"the {text.partition(':')[0]} that credentials.{name}.source names gave nothing"
        for name, text in zip(keys, firsts, strict=True)
        if not text.startswith("env:")
    )
    if keys:
        ways.append(f"A key can also come from a file, the keyring or a command: set credentials.{keys[0]}.source.")
    return AgentGuardError(f"no key or login for {policy.agent.command}: {', and '.join(tried)}.", " ".join(ways))
