"""Reads Maven's mirrors, repositories and servers from the user's and the installation's `settings.xml`."""

import base64
import glob
import hashlib
import os
import re
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from agentguard.toolchains.cache import Answer, cached
from agentguard.toolchains.host_env import HostEnv, UnusableSettingError, real
from agentguard.toolchains.project import listing, text_of
from agentguard.toolchains.settings import IndexSettings, locate
from agentguard.toolchains.toolchain import Cache, TaskSetup, Toolchain

_VARIABLE = re.compile(r"\$\{env\.(\w+)\}")
_ENCRYPTED = re.compile(r"(?:^|(?<=[^\\$]))\{([A-Za-z0-9+/=]{20,})\}")
_HARMLESS_PROPERTY = re.compile(r"maven\.(compiler|test)\.[\w.]+|project\.\w+\.\w+Encoding|download(Sources|Javadocs)")
_GROUP = re.compile(r"<groupId>([\w.-]+)</groupId>\s*<artifactId>([\w.-]+)</artifactId>")
_INSTALLED = "maven-metadata-local.xml"


def _parse(path: str, text: str) -> Element:
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError:
        raise UnusableSettingError(f"{path} is not valid XML") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element.attrib.clear()
    return root


def _home(outside: HostEnv) -> str | None:
    program = outside.which("mvn")
    return os.path.dirname(os.path.dirname(real(program))) if program else outside.path("MAVEN_HOME")


def _documents(outside: HostEnv, *, of_installation: bool) -> list[Element]:
    """Parse the settings, the user's first, which win."""
    home = _home(outside) if of_installation else None
    files = outside.read([f"{outside.home}/.m2/settings.xml", home and f"{home}/conf/settings.xml"])
    return [_parse(path, text) for path, text in files.items()]


def _text(outside: HostEnv, element: Element, name: str) -> str:
    text = (element.findtext(name) or "").strip().replace("${user.home}", outside.home)
    return _VARIABLE.sub(lambda found: outside.env.get(found[1], found[0]), text)


def _decrypt(text: str, password: str) -> str:
    """Undo `mvn --encrypt-password`: a salt, the length of some padding, and AES-CBC under a hash of the password."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    if not (found := _ENCRYPTED.search(text)):
        return text
    data = base64.b64decode(found[1])
    key = hashlib.sha256(password.encode() + data[:8]).digest()
    plain = Cipher(algorithms.AES(key[:16]), modes.CBC(key[16:])).decryptor().update(data[9 : len(data) - data[8]])
    return plain[: -plain[-1]].decode()


def _password(outside: HostEnv, server: Element) -> str:
    text = _text(outside, server, "password")
    for path, security in outside.read([f"{outside.home}/.m2/settings-security.xml"]).items():
        text = _decrypt(text, _decrypt(_text(outside, _parse(path, security), "master"), "settings.security"))
    return text


def _add(parent: Element, tag: str, **children: str) -> Element:
    element = SubElement(parent, tag)
    for name, text in children.items():
        SubElement(element, name).text = text
    return element


def _add_server(settings: IndexSettings, servers: Element, given: Element, url: str) -> None:
    outside, index = settings.outside, locate("maven", url)
    server = _add(servers, "server", id=_text(outside, given, "id"))
    if login := settings.login(index, _text(outside, given, "username"), _password(outside, given)):
        SubElement(server, "username").text, SubElement(server, "password").text = login
    headers = Element("httpHeaders")
    for header in given.iterfind("configuration/httpHeaders/property"):
        name, value = _text(outside, header, "name"), _text(outside, header, "value")
        if inside := settings.header(index, name, value):
            _add(headers, "property", name=name, value=inside)
    if len(headers):
        SubElement(server, "configuration").append(headers)


def _by_id(outside: HostEnv, documents: list[Element], path: str) -> dict[str, Element]:
    found: dict[str, Element] = {}
    for element in (element for document in documents for element in document.iterfind(path)):
        found.setdefault(_text(outside, element, "id"), element)
    return found


def _without_secrets(settings: IndexSettings, profile: Element) -> Element:
    """Take out the properties that are not known to be harmless: signing keys' passphrases are kept there."""
    properties = profile.find("properties")
    if properties is not None and (unknown := [one for one in properties if not _HARMLESS_PROPERTY.fullmatch(one.tag)]):
        properties[:] = [one for one in properties if one not in unknown]
        if settings.is_used:
            names = ", ".join(one.tag for one in unknown[:5])
            settings.leave_out(f"properties {names}", "they may be secrets", "-e MAVEN_OPTS=-DNAME=VALUE")
    return profile


def read(settings: IndexSettings) -> None:
    outside = settings.outside
    if not (documents := _documents(outside, of_installation=settings.is_used)):
        return
    inside, urls = Element("settings"), {}
    mirrors = _by_id(outside, documents, "mirrors/mirror").values()
    profiles = [_without_secrets(settings, one) for one in _by_id(outside, documents, "profiles/profile").values()]
    for entry in (*mirrors, *(one for profile in profiles for one in profile.iterfind("*/*[url]"))):
        if _text(outside, entry, "blocked") != "true" and (element := entry.find("url")) is not None:
            element.text = settings.add(_text(outside, entry, "url")) or settings.unreachable
            urls[_text(outside, entry, "id")] = element.text
    SubElement(inside, "mirrors").extend(mirrors)
    SubElement(inside, "profiles").extend(profiles)
    for name in ("activeProfiles", "pluginGroups"):
        SubElement(inside, name).extend(one for document in documents for one in document.iterfind(f"{name}/*"))
    servers = SubElement(inside, "servers")
    for name, server in _by_id(outside, documents, "servers/server").items():
        if urls.get(name, settings.unreachable) != settings.unreachable:
            _add_server(settings, servers, server, urls[name])
        elif settings.is_used:
            fix = "name a repository with that id in a profile of ~/.m2/settings.xml"
            settings.leave_out(f"password for {name}", "your settings do not say which host it is for", fix)
    mirrored = {word.strip() for mirror in mirrors for word in _text(outside, mirror, "mirrorOf").split(",")}
    settings.uses_default = "!central" in mirrored or mirrored.isdisjoint(("*", "external:*", "central"))
    settings.files[".m2/settings.xml"] = ElementTree.tostring(inside, "unicode") + "\n"


def default(outside: HostEnv) -> str | None:
    """Read the default repository's URL from the POM that all others inherit. Return None if Maven is not installed."""
    home = _home(outside)
    if not home or not (jars := glob.glob(f"{glob.escape(home)}/lib/maven-model-builder*.jar")):
        return None

    def ask() -> Answer:
        import zipfile

        try:
            with zipfile.ZipFile(jars[0]) as jar:
                pom = _parse(jars[0], jar.read("org/apache/maven/model/pom-4.0.0.xml").decode())
        except (OSError, KeyError, zipfile.BadZipFile):
            raise UnusableSettingError("its installation names none") from None
        return {"url": _text(outside, pom, "repositories/repository/url")}

    return cached(outside, "maven-default", jars, {}, ask)["url"]


def _installed(outside: HostEnv, repository: str) -> Iterator[str]:
    """List the artifacts that `mvn install` has put there, which are the user's own projects."""
    pending = list(listing(repository).folders)
    while pending:
        found = listing(f"{repository}/{(folder := pending.pop())}")
        versions = [name for name in found.folders if name[0].isdigit()]
        if _INSTALLED in found.names and (versions or "<version>" in text_of(f"{repository}/{folder}/{_INSTALLED}")):
            yield folder
        else:  # a group has such a file too, if a plugin was installed
            pending += (f"{folder}/{name}" for name in found.folders if name not in versions)


def set_up(setup: TaskSetup, folders: list[str]) -> None:
    outside = setup.outside
    setup.programs += [f"{home}/bin/java"] if (home := outside.path("JAVA_HOME")) else []
    moved = re.search(r"-Dmaven\.repo\.local=(\S+)", outside.env.get("MAVEN_OPTS", ""))
    configured = (_text(outside, one, "localRepository") for one in _documents(outside, of_installation=False))
    source = outside.expand((moved[1] if moved else next(configured, "")) or "~/.m2/repository")
    installed = set(_installed(outside, source))
    setup.add_cache_at(Cache((), hide=tuple(installed)), source, "~/.m2/repository")
    poms = {path: text_of(path) for folder in folders for path in [f"{folder}/pom.xml"]}
    without_parents = (re.sub(r"<parent>.*?</parent>", "", text, flags=re.DOTALL) for text in poms.values())
    own = {found[1] for text in without_parents if (found := re.search(r"<artifactId>([^<]+)", text))}
    for path, text in poms.items():
        for group, artifact in _GROUP.findall(text):
            if artifact not in own and (place := f"{group.replace('.', '/')}/{artifact}") in installed:
                setup.refer(path, f"{source}/{place}")


TOOLCHAIN = Toolchain(
    "maven",
    "maven",
    programs=("mvn", "java"),
    markers=("pom.xml",),
    read=read,
    default=default,
    carried=(".mvn/wrapper/maven-wrapper.jar",),
    caches=(Cache(("$MAVEN_USER_HOME/wrapper/dists", "~/.m2/wrapper/dists")),),
    set_up=set_up,
)
