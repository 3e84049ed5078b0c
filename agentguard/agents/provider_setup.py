"""Changes a policy so that a task uses the provider that the user's own agent would, with its keys outside.

Nothing here does I/O. The settings that it is given must be the user's own, without any of a repository's.
"""

import glob
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from msgspec.structs import replace

from agentguard.agents import config_formats, provider_apis, provider_keys
from agentguard.agents.config_formats import Table
from agentguard.agents.effective_settings import COMMAND_LINE, ENVIRONMENT, AgentSetting, EffectiveSettings
from agentguard.agents.provider_apis import ModelCall
from agentguard.agents.provider_keys import ProviderKey
from agentguard.agents.providers import Endpoint
from agentguard.credentials.agent_keys import AgentKeys
from agentguard.policy.agent import SettingsFilter
from agentguard.policy.hosts import HostPattern, Target, is_address, is_loopback, parse_target
from agentguard.policy.network import NetworkRules, is_private
from agentguard.policy.schema import Credential, Policy, RequestRule

_REGION = re.compile(r"[a-z0-9-]{1,40}")
_PROJECT = re.compile(r"[\w.:-]{1,100}", re.ASCII)
_EVERY_PROVIDER = "*"  # the name of an entry that selects nothing, and whose `bring` counts for all others
_WRITES = ("POST", "PUT", "PATCH", "DELETE")


class UnsupportedProviderError(Exception):
    """A provider cannot be set up as the user has it. The message is a sentence that says why, and quotes no secret."""


def agent_keys(endpoints: list[Endpoint], settings: EffectiveSettings) -> AgentKeys:
    """Return where each key of these endpoints is now."""
    found = AgentKeys(env={one.path[1]: one.text for one in settings.under("env") if _is_added_variable(one)})
    for endpoint in endpoints:
        for name, templates in endpoint.provider.chain_env.items():
            if value := next(filter(None, map(settings.fill, templates)), None):
                found.env[name] = value
        for key in _every_key(endpoint, settings):
            found.sources[key.variable] = key.source or f"env:{key.variable}"
            found.env |= {key.variable: key.value} if key.value else {}
    return found


def identity(endpoint: Endpoint, settings: EffectiveSettings) -> tuple[object, ...]:
    """Return all that decides where an endpoint is and whose account is used there. It has secrets."""
    provider = endpoint.provider
    keys = [(key.variable, key.source, key.value) for key in provider_keys.find(provider, settings)]
    names = [*provider.more_regions, *provider.projects]
    if provider.cloud and not keys:
        names += ["env.GOOGLE_APPLICATION_CREDENTIALS" if provider.cloud == "vertex" else "env.AWS_*"]
    named = {one.path: one.value for name in names for one in settings.under(name)}
    chain = [settings.fill(template) for templates in provider.chain_env.values() for template in templates]
    return endpoint._replace(causes=[]), keys, named, chain


def _is_added_variable(setting: AgentSetting) -> bool:
    is_valid = len(setting.path) == 2 and setting.path[1].isidentifier() and "\0" not in setting.text
    return is_valid and setting.origin != ENVIRONMENT


def _every_key(endpoint: Endpoint, settings: EffectiveSettings) -> Iterator[ProviderKey]:
    yield from provider_keys.find(endpoint.provider, settings)
    for headers in provider_keys.extra_headers(endpoint.provider, settings):
        yield from (part for part in headers.parts if isinstance(part, ProviderKey))


class ProviderSetup:
    """Collects what the endpoints need, and makes a policy of it."""

    def __init__(self, policy: Policy, settings: EffectiveSettings, with_repository: EffectiveSettings) -> None:
        self._policy, self._settings, self._with_repository = policy, settings, with_repository
        self._credentials: dict[str, Credential] = {}
        self._keys: dict[str, ProviderKey] = {}
        self._unused: set[str] = set()  # the profile's credentials that the bare agent would not send to their hosts
        self._scopes: list[str] = []
        self._allowed: list[RequestRule] = []
        self._denied: list[RequestRule] = []
        self._resolve: dict[str, str] = {}
        self._variables: dict[str, str] = {}
        self._files: dict[str, Table] = {}
        self._private: list[str] = []  # left out of the copies of the user's files, where the task has their equal

    def add(self, endpoint: Endpoint) -> None:
        """Set an endpoint up. Raises UnsupportedProviderError."""
        provider, settings = endpoint.provider, self._settings
        _check(endpoint, settings, self._policy)
        calls = {} if endpoint.is_usual else self._model_calls(endpoint)
        for target, wanted in calls.items():
            self._open(target, wanted, local=_is_local(endpoint))
        keys = provider_keys.find(provider, settings)
        if given := self._users_credential(endpoint):
            variable = given
        else:
            variable = keys[0].variable if keys else ""
            for key in keys:
                self._add_key(key, endpoint, calls)
            if not keys and provider.cloud and provider.cloud_login:
                self._add_chain(endpoint, calls)
            elif not keys and provider.needs_key:
                raise UnsupportedProviderError(f"It has no key: set {provider_keys.variables(provider, settings)[0]}.")
        agent = self._policy.agent
        self._unused.update(provider_keys.variables(provider, settings) if agent.several_providers else agent.keys)
        self._bring(endpoint, calls)
        by_command = not given and bool(keys) and keys[0].source.startswith("command:")
        added = provider.set | (provider.set_with_key if variable else {})
        for name, template in (added | (provider.set_with_command if by_command else {})).items():
            more = {"url": endpoint.url, "region": endpoint.region, "key": variable, "placeholder": f"${{{variable}}}"}
            if (path := settings.path(name)) and (value := settings.fill(template, None, **more)):
                self._set(path, value, provider.file)

    def _users_credential(self, endpoint: Endpoint) -> str:
        """Return the credential that the user's config has for an endpoint which is not the usual one, if any."""
        names = provider_keys.variables(endpoint.provider, self._settings)
        own = (
            name
            for name, one in self._policy.credentials.items()
            if not endpoint.is_usual
            and endpoint.is_at(one.hosts)
            and (name in names or (endpoint.provider.cloud and (one.signs or one.is_google)))
        )
        name = next(own, "")
        self._credentials |= {name: self._policy.credentials[name]} if name else {}
        return name

    def _regions(self, endpoint: Endpoint) -> list[str]:
        more = (one.text for name in endpoint.provider.more_regions for one in self._settings.under(name))
        regions = list(dict.fromkeys(filter(None, (endpoint.region, *more))))
        if not all(map(_REGION.fullmatch, regions)):
            raise UnsupportedProviderError("A region's name has only lower-case letters, digits and dashes.")
        return regions

    def _projects(self, endpoint: Endpoint) -> list[str]:
        named = [setting.text for setting in map(self._settings.get, endpoint.provider.projects) if setting]
        if not all(map(_PROJECT.fullmatch, named)):
            raise UnsupportedProviderError("A project's id has only letters, digits, dashes, dots and colons.")
        return list(dict.fromkeys(named))

    def _model_calls(self, endpoint: Endpoint) -> dict[Target, list[ModelCall]]:
        cloud, urls = endpoint.provider.cloud, [endpoint.url]
        projects = self._projects(endpoint)
        if cloud and endpoint.url == provider_apis.cloud_url(cloud, endpoint.region):
            urls = [provider_apis.cloud_url(cloud, region) for region in self._regions(endpoint)]
        found = {url: provider_apis.model_calls(url, cloud, projects, local=_is_local(endpoint)) for url in urls}
        if cloud == "bedrock":
            found.update(map(provider_apis.bedrock_catalog, self._regions(endpoint)))
        targets = ((endpoint._replace(url=url).target, calls) for url, calls in found.items())
        return {target: calls for target, calls in targets if target}

    def _open(self, target: Target, calls: list[ModelCall], *, local: bool) -> None:
        """Allow the model's requests, and for a local server refuse all others unless the user has allowed its port."""
        host, network = str(target), self._policy.network
        for method, path in calls:
            self._allowed.append(RequestRule(host=host, methods=(method,), path=path, action="allow"))
            if method == "GET":
                self._denied.append(RequestRule(host=host, methods=_WRITES, path=path, action="deny"))
        if local and HostPattern(*target) not in map(HostPattern.parse, network.allow):
            self._denied.append(RequestRule(host=host, action="deny"))
        is_name = not is_address(target.host) and not is_loopback(target.host)
        if is_name and target not in map(parse_target, network.resolve):
            self._resolve[host] = host  # a company's gateway, or a cloud's private link, has a private address

    def _add_key(self, key: ProviderKey, endpoint: Endpoint, calls: dict[Target, list[ModelCall]]) -> None:
        known = self._keys.setdefault(key.variable, key)
        is_taken = key.variable in self._policy.credentials and key.variable not in self._policy.agent.keys
        if is_taken or (known.source, known.value) != (key.source, key.value):
            raise UnsupportedProviderError(f"{key.variable} is the name of another credential.")
        self._add_credential(key.variable, f"agent:{key.variable}", endpoint, calls, key.header)
        self._private += map(glob.escape, (".".join(key.setting.path), key.setting.written))

    def _add_chain(self, endpoint: Endpoint, calls: dict[Target, list[ModelCall]]) -> None:
        if endpoint.provider.cloud == "vertex":
            name, source = "GOOGLE_OAUTH_ACCESS_TOKEN", "google:cloud-platform"
            if projects := self._projects(endpoint):  # or the task would get that of the default credentials
                self._variables.setdefault("GOOGLE_CLOUD_PROJECT", projects[0])
        else:
            self._scopes += (f"{region}/{endpoint.provider.cloud}" for region in self._regions(endpoint))
            name, source = "AWS_ACCESS_KEY_ID", f"aws:{','.join(dict.fromkeys(self._scopes))}"
        if not endpoint.tls:
            raise UnsupportedProviderError("A cloud's credentials are sent only over TLS.")
        others = (one for one in self._policy.credentials.values() if one.is_google or one.signs)
        if name in self._policy.credentials or any(one.is_google == source.startswith("google") for one in others):
            raise UnsupportedProviderError("Your config has a credential of that cloud. Add this host to its hosts.")
        self._add_credential(name, f"agent:{source}", endpoint, calls, None)

    def _add_credential(
        self, name: str, source: str, endpoint: Endpoint, calls: dict[Target, list[ModelCall]], header: str | None
    ) -> None:
        """Add a credential, or more hosts to one. It keeps what the policy says of the key that it stands for."""
        given = self._policy.credentials.get(name, Credential())
        before = self._credentials.get(name, Credential())
        if before.hosts and before.plain_http == endpoint.tls:
            raise UnsupportedProviderError(f"{name} would go to one provider with TLS, and to another without.")
        hosts = (str(target).removesuffix(":443") for target in calls or [endpoint.target])
        only = (f"{target}{call.path}" for target, wanted in calls.items() for call in wanted)
        self._credentials[name] = Credential(
            hosts=tuple(dict.fromkeys((*before.hosts, *hosts))),
            source=source,
            required=True,
            header=header or given.header,
            parameter=given.parameter,
            other_keys=given.other_keys and not calls,
            issued_keys=given.issued_keys,
            only=tuple(dict.fromkeys((*before.only, *(only if calls else given.only)))),
            plain_http=not endpoint.tls,
        )

    def _bring(self, endpoint: Endpoint, calls: dict[Target, list[ModelCall]]) -> None:
        """Give the task the settings that select the endpoint, and those that go with it."""
        provider, settings = endpoint.provider, self._settings
        self._private += filter(None, map(settings.fill, provider.private))
        skipped = [
            one
            for name in (*provider.private, *provider.key_settings, provider.stored_key)
            for one in settings.under(name)
        ]
        skipped += (key.setting for key in provider_keys.find(provider, settings))
        for setting, parts in provider_keys.extra_headers(provider, settings):
            skipped.append(setting)
            field = "${placeholder:%s}" if setting.path[0] == "env" else "${%s}"
            for key in (part for part in parts if isinstance(part, ProviderKey)):
                self._add_key(key, endpoint, calls)
            text = "".join(part if isinstance(part, str) else field % part.variable for part in parts)
            self._set(setting.path, text, provider.file)
        shared = (name for one in self._policy.agent.providers if one.name == _EVERY_PROVIDER for name in one.bring)
        names = (*shared, *provider.bring, *provider.more_regions, *provider.projects)
        tables = [one for name in provider.header_variables for one in settings.under(name)]
        for setting in (*endpoint.causes, *(one for name in names for one in settings.under(name))):
            in_force = self._with_repository.get(".".join(setting.path))
            if setting in skipped or setting.origin == COMMAND_LINE or (in_force and in_force.value != setting.value):
                continue
            value = settings.expand(setting.value) if isinstance(setting.value, str) else setting.value
            is_known = setting.path[0] == "env" or setting in endpoint.causes or setting in tables
            if not is_known and provider_keys.may_be_secret(setting.path[-1], value):
                raise UnsupportedProviderError(f"{setting.written} may hold a secret, which cannot be kept outside.")
            self._set(setting.path, value, provider.file)

    def _set(self, path: tuple[str, ...], value: Any, file: str) -> None:
        if path[0] == "env":
            self._variables[path[1]] = str(value).lower() if isinstance(value, bool) else str(value)
            self._private.append(".".join(path))
        elif file:
            self._private.append(".".join(map(glob.escape, path)))
            for name in reversed(path):
                value = {name: value}
            self._files[file] = config_formats.merge(self._files.get(file, {}), value)

    def policy(self) -> Policy:
        """Return the policy with all that was added. The user's own rules, variables and overrides win."""
        policy, agent, network = self._policy, self._policy.agent, self._policy.network
        credentials = {
            name: replace(one, required=False) if name in agent.keys and one.required is None else one
            for name, one in policy.credentials.items()
            if name not in self._unused or name not in agent.keys
        }
        credentials |= self._credentials
        override = dict(agent.override)
        for path, document in self._files.items():
            own = config_formats.parse(path, override.get(path, "").encode())
            override[path] = config_formats.render(path, config_formats.merge(document, own))
        rules = dict.fromkeys((*self._allowed, *self._denied))
        return replace(
            policy,
            credentials=credentials,
            env=replace(policy.env, set=self._variables | policy.env.set),
            network=replace(network, rules=(*network.rules, *rules), resolve=self._resolve | network.resolve),
            agent=replace(
                agent,
                keys=tuple(name for name in credentials if name in agent.keys or name in self._credentials),
                override=override,
                settings={path: self._with_private(rules) for path, rules in agent.settings.items()},
            ),
        )

    def _with_private(self, rules: SettingsFilter) -> SettingsFilter:
        """Add the private settings, and the dropped tables that they are in, which now need no notice."""
        tables = (name for name in rules.drop if any(one.startswith(f"{name}.") for one in self._private))
        return replace(rules, private=tuple(dict.fromkeys((*rules.private, *self._private, *tables))))


def _is_local(endpoint: Endpoint) -> bool:
    target = endpoint.target
    return not endpoint.tls or (target is not None and (is_private(target) or is_loopback(target.host)))


def _check(endpoint: Endpoint, settings: EffectiveSettings, policy: Policy) -> None:
    provider = endpoint.provider
    if not provider.keys or not endpoint.target:
        raise UnsupportedProviderError("")
    if not endpoint.is_usual and (denial := NetworkRules(policy.network, {}).denies(endpoint.target)):
        raise UnsupportedProviderError(f"network.deny has {denial}.")
    if found := next((one for name in provider.unsupported for one in settings.under(name)), None):
        raise UnsupportedProviderError(f"A task cannot use {found.written}.")
    url = urlsplit(endpoint.url)
    if "@" in url.netloc or any(provider_keys.may_be_secret(*pair) for pair in parse_qsl(url.query)):
        raise UnsupportedProviderError("Its URL holds a secret, which cannot be kept outside. Send that in a header.")
    if re.search(r"[^!-~]|\*|//|/\.\.?(/|$)", url.path) or not endpoint.url.isprintable():
        raise UnsupportedProviderError("Its URL's path has a space, a control character, *, // or a dot segment.")
