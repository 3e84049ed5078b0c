"""Finding and parsing devcontainer.json."""

import hashlib
import json
import os
import random

import pytest

from agentguard.errors import AgentGuardError
from agentguard.policy.devcontainer import parser, properties
from agentguard.policy.devcontainer.settings import Expander
from agentguard.policy.load import load

from support.user import write

USUAL = ".devcontainer/devcontainer.json"
SAMPLE = """// For format details, see https://example.test/devcontainer.json
{
\t"name": "Café", /* a, } comment */
\t"image": "ghcr.io/me/dev:1",
\t"customizations": {"vscode": {"containerEnv": 1}},
\t"containerEnv": {"URL": "http://a/*b*/,}", "N": 1, "ON": true,},
\t"remoteEnv": {"GONE": null},
\t"postCreateCommand": {"a": "npm ci", "b": ["echo", "x y"], "c": ""},
\t// "features": {},
}
"""


def parse(content):
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    return parser.parse("f.json", content.encode() if isinstance(content, str) else content, "", (), lambda _: False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it(encoding, end):
    settings, left_out = parse(SAMPLE.replace("\n", end).encode(encoding))
    assert (settings.image, left_out) == ("ghcr.io/me/dev:1", [])
    assert settings.container_env == {"URL": "http://a/*b*/,}", "N": "1", "ON": "true"}
    assert settings.remote_env == {"GONE": None}
    assert settings.commands == {"postCreateCommand": [["/bin/sh", "-c", "npm ci"], ["echo", "x y"]]}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('dev:1",', 'dev:1"', "line 5, column 2 is not valid JSON: Expecting ','"),
        ('"image"', "\u201cimage\u201d", "line 4, column 2 is not valid JSON: Expecting property name"),
        ('// "features"', '/* "features"', "line 9, column 2 is not valid JSON"),
        ("{},\n}", "{},\n", "but the file ends"),
        ("ghcr.io/me/dev:1", "Not An Image", "line 4: image is not an image's reference"),
        ('"ghcr.io/me/dev:1"', "[]", "line 4: image is not a string"),
        ('"N": 1', '"N": [1]', "line 6: containerEnv.N is not a string"),
        ('"N": 1', '"N": 3.10', "line 6: containerEnv.N is a fraction"),
        ('"N": 1', '"N": "\\u0000"', "line 6: containerEnv.N has a NUL"),
        ('"N": 1', '"N": "\\ud800"', "half of a surrogate pair"),
        ('{"GONE": null}', '["A=b"]', "line 7: remoteEnv is not an object"),
        ('"x y"', "1", "line 8: postCreateCommand.b is not a command"),
        ('"npm ci"', "{}", "line 8: postCreateCommand.a is not a command"),
        ('"Café"', "[" * 100_000, "nested too deeply"),
        ("Café", " " * parser.MAX_BYTES, "larger than"),
        ('{"GONE": null}', json.dumps({f"V{n}": "" for n in range(501)}), "more than 500 entries"),
        (SAMPLE, "[]", "not a JSON object"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_is_named_with_its_line(old, new, words):
    with pytest.raises(AgentGuardError) as raised:
        parse(SAMPLE.replace(old, new).replace("\n", "\r\n"))
    assert words in raised.value.message
    assert raised.value.fix


def test_any_damage_gives_settings_or_an_error_for_the_user():
    chance, outcomes = random.Random(1), set()
    pieces = [*'{}[]",:/*\\\n$', "null", "1e999", "${localEnv:A}", "\\udc80", '"image":', '"mounts":[1],']
    for _ in range(1500):
        text = SAMPLE
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice(pieces) + text[at + chance.randint(0, 4) :]
        try:
            json.dumps([item.what for item in parse(text)[1]], ensure_ascii=False).encode()
            outcomes.add("parsed")
        except AgentGuardError as error:
            outcomes.add(error.message.encode() and "refused")
    assert outcomes == {"parsed", "refused"}


def test_what_reaches_the_host_is_never_kept_and_each_is_named_with_a_fix():
    asked = {
        **dict.fromkeys(("initializeCommand", "workspaceMount", "dockerComposeFile", "remoteUser"), "x"),
        **{name: ["x"] for name in ("mounts", "capAdd", "securityOpt")},
        "runArgs": ["--gpus=all"],
        "privileged": True,
        "features": {"f": {}},
        "build": {"dockerfile": "D"},
        "forwardPorts": [3000, "db:5432"],
        "postCreatecommand": "x",
        "image": "${localEnv:IMAGE}",
        "postStartCommand": "echo ${env:HOME}",
    }
    variables = {"TOKEN": "${localEnv:TOKEN}", "TZ": "${localEnv:TZ:UTC}", "a.b": "c"}
    settings, left_out = parse({**asked, "containerEnv": variables, "appPort": [], "name": "n"})
    assert (settings.image, settings.commands, list(settings.container_env)) == (None, {}, ["TZ"])
    fixes = {item.what.removesuffix(" of f.json"): item.fix for item in left_out}
    assert set(fixes) == {*asked, "containerEnv TOKEN", "containerEnv TZ", "containerEnv 'a.b'"}
    assert all(fixes.values())
    assert (fixes["forwardPorts"], fixes["containerEnv TOKEN"]) == ("--publish 3000", "-e TOKEN")
    assert (fixes["postCreatecommand"], fixes["runArgs"][:5]) == ("write postCreateCommand", "--gpu")


def test_references_are_replaced_once_and_never_by_the_hosts_variables():
    expand = Expander("/home/me/app", {"A": "${containerEnv:B}", "B": "b", "EMPTY": ""}).expand
    assert expand("${containerWorkspaceFolder} ${localWorkspaceFolderBasename}") == "/home/me/app app"
    assert expand("${containerEnv:A}|${containerEnv:C}|${containerEnv:EMPTY:x}") == "${containerEnv:B}||"
    assert expand("${localEnv:B:http://a:1} ${containerEnv:C:d}") == "http://a:1 d"
    assert expand("${B} ${B:-${containerEnv:B}} ${") == "${B} ${B:-b} ${"
    with pytest.raises(OverflowError):
        Expander("/", {"A": "x" * 1000}).expand("${containerEnv:A}" * 101)


def test_an_images_label_is_only_named():
    label = json.dumps([{"id": "f", "privileged": True, "init": True}, 1, {"postCreateCommand": "x", "mounts": []}])
    (item,) = properties.of_label(label, "dev", USUAL)
    assert item.what == "postCreateCommand, privileged in the label devcontainer.metadata of dev"
    assert properties.of_label("{", "dev", USUAL) == properties.of_label('{"id": "f"}', "dev", USUAL) == []


class Checkout:
    def __init__(self, place):
        self.root, self.home, self.trusted = place / "repo", place / "home", set()

    def add(self, file, *, trust=True, **document):
        path = write(self.root / file, json.dumps(document))
        self.trusted |= {(str(path), hashlib.sha256(path.read_bytes()).hexdigest())} if trust else set()
        return path

    def load(self, env=(), /, **flags):
        return load({"HOME": str(self.home), **dict(env)}, str(self.root), "sh", None, flags, self.trusted)


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_the_three_locations_in_their_order(checkout):
    assert checkout.load().devcontainer == (None, (), None)
    checkout.add(".devcontainer/a/devcontainer.json", image="a")
    assert checkout.load().policy.image == "a"
    checkout.add(".devcontainer/b/devcontainer.json", image="b")
    loaded = checkout.load()
    assert (loaded.policy.image, loaded.devcontainer.left_out[0].why) == (None, "there are several to choose from")
    checkout.add(".devcontainer.json", image="beside")
    assert checkout.load().policy.image == "beside"
    path = checkout.add(USUAL, image="usual")
    assert checkout.load().origin_of(("image", "usual")) == str(path)
    assert checkout.load(devcontainer={"folder": "b"}).policy.image == "b"
    loaded = checkout.load(devcontainer={"folder": "c"})
    assert (loaded.policy.image, "names c" in loaded.devcontainer.left_out[0].why) == (None, True)
    with pytest.raises(AgentGuardError, match=r"devcontainer\.folder"):
        checkout.load(devcontainer={"folder": "../elsewhere"})


def test_a_file_that_is_not_trusted_is_only_named_whatever_it_is(checkout):
    path = checkout.add(USUAL, trust=False, image="dev")
    checkout.trusted.add((str(checkout.root), hashlib.sha256(path.read_bytes()).hexdigest()))  # as of a policy file
    (item,) = (loaded := checkout.load()).devcontainer.left_out
    assert (loaded.policy.image, item.what, item.fix) == (None, USUAL, "agentguard trust")
    checkout.add(USUAL, image="dev").write_text("not JSON")
    assert "changed since you trusted it" in checkout.load().devcontainer.left_out[0].why
    for make in (os.mkfifo, lambda path: path.symlink_to("gone"), os.mkdir):
        path.unlink()
        make(path)
        assert "cannot be read" in checkout.load().devcontainer.left_out[0].why


def test_the_users_flags_and_config_win(checkout):
    variables = {"SET": "1", "PASSED": "${localEnv:PASSED}", "UNSET": "1", "LANG": "C"}
    checkout.add(USUAL, image="dev", features={"f": {}}, containerEnv=variables, onCreateCommand="x")
    write(checkout.home / ".config/agentguard/config.toml", 'image = "mine"\nenv.set.SET = "2"')
    loaded = checkout.load({"PASSED": "2", "LANG": "de_DE"}, env={"pass": ["PASS*", "UNSET"]})
    assert (loaded.policy.image, loaded.devcontainer.left_out) == ("mine", ())
    assert list(loaded.devcontainer.settings.container_env) == ["UNSET", "LANG"]
    assert checkout.load(image="").policy.image == ""
    write(checkout.root / ".agentguard.toml", 'devcontainer.skip = ["onCreateCommand"]')
    assert checkout.load().devcontainer.settings.commands == {}
    write(checkout.root / ".agentguard.toml", "devcontainer.enabled = false")
    assert checkout.load().devcontainer == (None, (), None)
