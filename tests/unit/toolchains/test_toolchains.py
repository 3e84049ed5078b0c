"""What a task gets of each tool's settings. No tool is run."""

import base64
import json
import tomllib

import pytest

from agentguard.daemon.planning import toolchain_setup
from agentguard.policy.load import load
from agentguard.toolchains import registry
from agentguard.toolchains.preset import Packages
from agentguard.toolchains.project import ProjectTree

from support.user import write

TOKEN, HOST = "canary-0123456789abcdef", "index.example.test"
URL, WITH_LOGIN = f"https://{HOST}/a", f"https://ada:{TOKEN}@{HOST}/a"
BASIC = base64.b64encode(f"ada:{TOKEN}".encode()).decode()
NETRC = {".netrc": f"machine {HOST} login ada password {TOKEN}\n"}
MIRROR = f"<mirrors><mirror><id>co</id><mirrorOf>*</mirrorOf><url>{URL}</url></mirror></mirrors>"
REPOSITORY = f"<repositories><repository><id>co</id><url>{URL}</url></repository></repositories>"
PROPERTIES = f"<properties><gpg.passphrase>{TOKEN}</gpg.passphrase></properties>"
LOGIN = f"<username>ada</username><password>{TOKEN}</password>"
HEADER = (
    "<configuration><httpHeaders><property><name>{}</name><value>{}</value></property></httpHeaders></configuration>"
)


def maven(place, server):
    return {".m2/settings.xml": f"<settings>{place}<servers><server><id>co</id>{server}</server></servers></settings>"}


def gradle(body, name="init.gradle"):
    return {f".gradle/{name}": f'allprojects {{ repositories {{ maven {{\n{body}\nurl = uri("{URL}") }} }} }}'}


class Machine:
    def __init__(self, place):
        self.place, self.home, self.repo = place, place / "home", place / "repo"
        self.env = {"HOME": str(self.home), "PATH": "/nonexistent", "PIP_CONFIG_FILE": "/dev/null"}
        self.repo.mkdir()

    def has(self, given, root=None):
        for name, text in given.items():
            if name.isupper() and "." not in name:
                self.env[name] = text
            else:
                write((root or self.home) / name, text)

    def packages(self, tool):
        write(self.repo / registry.TOOLCHAINS[tool].markers[0], "")
        return Packages(self.env, str(self.repo), str(self.place / "cache"), {})

    def set_up(self, *ignored, profile=None, **flags):
        policy = load(self.env, None, "true", profile, flags, ()).policy
        return toolchain_setup.find(policy, self.env, ProjectTree(str(self.repo), None, ignored), str(self.place))


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


WITH_TOKENS = [
    ("pnpm", {".config/pnpm/rc": f"registry={URL}\n//{HOST}/a/:_authToken={TOKEN}\n"}),
    ("pnpm", {".config/pnpm/config.yaml": f"registry: {URL}\n", ".config/pnpm/auth.ini": f"//{HOST}/a/:_auth={BASIC}"}),
    ("yarn", {".yarnrc.yml": f"npmRegistryServer: {URL}\nnpmAuthToken: ${{T}}\n", "T": TOKEN}),
    ("yarn", {".yarnrc.yml": f"npmScopes:\n  co:\n    npmRegistryServer: {URL}\n    npmAuthIdent: ada:{TOKEN}\n"}),
    ("yarn", {".yarnrc.yml": f"npmRegistries:\n  //{HOST}/a:\n    npmAuthIdent: {BASIC}\n"}),
    ("yarn", {".yarnrc": f'# a comment\n"@co:registry" "{WITH_LOGIN}"\n'}),
    ("bun", {".bunfig.toml": f'[install.scopes]\nco = {{ url = "{URL}", token = "$T" }}\n', "T": TOKEN}),
    ("bun", {".bunfig.toml": f'[install]\nregistry = "{WITH_LOGIN}"\n'}),
    (
        "poetry",
        {
            "POETRY_REPOSITORIES_C_O_URL": URL,
            ".config/pypoetry/auth.toml": f'[http-basic.c-o]\nusername = "ada"\npassword = "{TOKEN}"\n',
        },
    ),
    ("conda", {".condarc": f"channels:\n  - {WITH_LOGIN}\n  - defaults\n"}),
    ("conda", {".condarc": f"channel_alias: {URL}\n", **NETRC}),
    ("go", {".config/go/env": f"GOPROXY={WITH_LOGIN},direct\n"}),
    ("go", {"GOPROXY": f"{HOST}/a|off", **NETRC}),
    ("maven", maven(MIRROR, LOGIN)),
    ("maven", maven(MIRROR, LOGIN.replace(TOKEN, "${env.T}")) | {"T": TOKEN}),
    (
        "maven",
        maven(f"<profiles><profile><id>a</id>{REPOSITORY}</profile></profiles>", HEADER.format("Private-Token", TOKEN)),
    ),
    ("maven", maven(MIRROR, HEADER.format("Authorization", f"Basic {BASIC}"))),
    ("gradle", gradle(f"credentials {{\nusername 'ada'\npassword '{TOKEN}'\n}} // was {TOKEN}")),
    (
        "gradle",
        gradle('credentials { username = "ada"; password = System.getenv("T") }', "init.d/a.gradle.kts") | {"T": TOKEN},
    ),
    ("gradle", {".gradle/gradle.properties": f"coUrl=https\\://{HOST}/a\ncoUsername=ada\ncoPassword = {TOKEN}\n"}),
    ("bundler", {".bundle/config": f'---\nBUNDLE_INDEX__EXAMPLE__TEST: "ada:{TOKEN}"\n'}),
    ("bundler", {"BUNDLE_MIRROR__ALL": URL, "BUNDLE_INDEX__EXAMPLE__TEST": TOKEN}),
    (
        "gradle",
        gradle("credentials { username = u; password = p }") | {".gradle/gradle.properties": f"u=ada\np={TOKEN}"},
    ),
    ("bundler", {".gemrc": f"---\n:sources:\n- {WITH_LOGIN}\n"}),
]


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["clean", "windows"])
@pytest.mark.parametrize(("tool", "given"), WITH_TOKENS)
def test_a_mirror_is_allowed_and_its_token_becomes_a_placeholder_for_that_host(machine, tool, given, saved):
    machine.has({name: saved(text) if "." in name and name != ".netrc" else text for name, text in given.items()})
    packages = machine.packages(tool)
    inside = json.dumps([packages.home_files, packages.variables])
    (secret,) = packages.secrets.values()
    assert {index.target.host for index in packages.by_tool[tool]} == {HOST}
    assert (secret.value(), packages.secret_hosts[secret.name]) == (TOKEN, [f"{HOST}:443"])
    assert secret.placeholder in inside or base64.b64encode(f"ada:{secret.placeholder}".encode()).decode() in inside
    assert TOKEN not in inside
    assert BASIC not in inside
    assert (packages.notices, packages.left_out) == ([], ())


@pytest.mark.parametrize(
    ("tool", "given", "why"),
    [
        (
            "poetry",
            {".config/pypoetry/auth.toml": f'[http-basic.co]\nusername = "a"\npassword = "{TOKEN}"'},
            "which host",
        ),
        ("conda", {".condarc": f"channels: [https://{HOST}/t/{TOKEN}/a]"}, "URL's path"),
        ("yarn", {".yarnrc.yml": f"npmAuthToken: {TOKEN}"}, "names no registry"),
        ("maven", maven("", LOGIN), "which host"),
        ("maven", maven(MIRROR, HEADER.format("X-Own", TOKEN)), "usual headers"),
        (
            "maven",
            {".m2/settings.xml": f"<settings><profiles><profile>{PROPERTIES}</profile></profiles></settings>"},
            "may be secrets",
        ),
        ("gradle", gradle(f"def p = '{TOKEN}'\ncredentials {{ username 'a'; password p }}"), "cannot be replaced"),
        (
            "gradle",
            gradle(f"credentials {{ username 'a'; password findProperty('p') ?: '{TOKEN}' }}"),
            "cannot be replaced",
        ),
        (
            "gradle",
            gradle(f"credentials(HttpHeaderCredentials) {{ name = 'a'; value = '{TOKEN}' }}"),
            "cannot be replaced",
        ),
        (
            "gradle",
            {".gradle/gradle.properties": f"signing.key={TOKEN}\norg.gradle.jvmargs=-Dpassword={TOKEN}"},
            "may be secrets",
        ),
    ],
)
def test_a_token_that_cannot_be_brought_stays_out_and_the_task_says_why(machine, tool, given, why):
    machine.has(given)
    packages, setup = machine.packages(tool), machine.set_up()
    (item,) = packages.left_out
    assert why in item.why
    assert item.fix
    assert TOKEN not in repr([packages.home_files, packages.variables, item, setup.files, setup.variables])
    assert packages.secrets == {}


@pytest.mark.parametrize(
    ("tool", "path"),
    [
        ("maven", ".m2/settings.xml"),
        ("yarn", ".yarnrc.yml"),
        ("conda", ".condarc"),
        ("bun", ".bunfig.toml"),
        ("pnpm", ".config/pnpm/config.yaml"),
    ],
)
@pytest.mark.parametrize("text", [f"<a {TOKEN}: [", "- 1"])
def test_broken_settings_are_named_and_open_no_default_index(machine, tool, path, text):
    machine.has({path: text})
    packages = machine.packages(tool)
    (notice,) = packages.notices
    assert notice.startswith(f"{tool}: its indexes are not allowed")
    assert TOKEN not in notice + repr(machine.set_up().left_out)
    assert tool not in packages.at_defaults


def test_go_keeps_its_private_names_and_never_turns_to_its_default_proxy(machine):
    machine.has({".config/go/env": "GOPROXY=file:///mirror\nGOPRIVATE=corp.test\nGOAUTH=cat /key\n"})
    packages, setup = machine.packages("go"), machine.set_up()
    assert packages.home_files[".config/go/env"] + setup.files[".config/go/env"] == "GOPROXY=off\nGOPRIVATE=corp.test\n"
    assert [item.what for item in packages.left_out] == ["go's index in a directory"]


def test_only_the_ecosystems_of_the_repository_get_caches_and_default_indexes(machine):
    machine.has({"go/pkg/mod/a": "", ".cargo/registry/a": "", ".m2/repository/a": ""})
    machine.has({"services/api/go.mod": "", "node_modules/a/Cargo.toml": "", "ignored/pom.xml": ""}, machine.repo)
    assert [one.path for one in machine.set_up("ignored").overlays] == ["~/go/pkg/mod"]
    assert {"go", "bundler"} & set(machine.packages("npm").at_defaults) == {"go"}


@pytest.mark.parametrize("profile", ["hardened", "critical"])
def test_the_stricter_levels_have_no_caches_whatever_the_config_says(machine, profile):
    machine.has({"go/pkg/mod/a": "", ".config/agentguard/config.toml": "filesystem.caches = true"})
    machine.has({"go.mod": ""}, machine.repo)
    assert machine.set_up().overlays
    assert machine.set_up(profile=profile).overlays == machine.set_up(profile=profile).left_out == []
    assert [item.fix for item in machine.set_up(backend="microvm").left_out] == ["--backend jail"]


def test_a_moved_cache_is_where_the_tool_looks_inside(machine):
    machine.has({"moved/uv/wheels-v8/a": "", "XDG_CACHE_HOME": f"{machine.home}/moved"})
    machine.has({"uv.lock": ""}, machine.repo)
    assert [one[:2] for one in machine.set_up().overlays] == [("~/.cache/uv", f"{machine.home}/moved/uv")]
    assert [one.path for one in machine.set_up(env={"pass": ["XDG_*"]}).overlays] == [f"{machine.home}/moved/uv"]


@pytest.mark.parametrize(
    ("manifest", "text", "marker"),
    [
        ("go.mod", "replace a.test/b => ../beside\n", "go.mod"),
        ("go.work", "use (\n\t.\n\t../beside\n)\n", "go.mod"),
        ("Cargo.toml", 'b = { path = "../beside" }\n', "Cargo.toml"),
        ("Gemfile", "gem 'b', path: '../beside'\n", "b.gemspec"),
        ("requirements.txt", "-e ../beside\n", "pyproject.toml"),
    ],
)
def test_a_path_dependency_is_named_only_if_it_is_a_package(machine, manifest, text, marker):
    machine.has({f"repo/{manifest}": text, "beside/id_rsa": ""}, machine.place)
    assert machine.set_up().references == {}
    write(machine.place / "beside" / marker, "")
    assert machine.set_up().references == {str(machine.place / "beside"): manifest}


def test_dependencies_that_a_cache_hides_are_named(machine):
    machine.has(
        {"GOPRIVATE": "corp.test", "go/pkg/mod/corp.test/a@v1.0.0/a": "", "go/pkg/mod/corp.test/b@v1.0.0/a": ""}
    )
    machine.has({".m2/repository/co/lib/1/a": "", ".m2/repository/co/lib/maven-metadata-local.xml": ""})
    pom = "<artifactId>app</artifactId><dependency><groupId>co</groupId><artifactId>lib</artifactId></dependency>"
    machine.has({"go.mod": "require corp.test/a v1.0.0\n", "pom.xml": pom}, machine.repo)
    expected = {f"{machine.home}/go/pkg/mod/corp.test/a@v1.0.0", f"{machine.home}/.m2/repository/co/lib"}
    assert machine.set_up().references.keys() == expected


def test_ignored_lock_files_are_carried_unless_they_hold_a_credential(machine):
    machine.has({"Gemfile": "", "Gemfile.lock": WITH_LOGIN, "Cargo.toml": "", "Cargo.lock": URL}, machine.repo)
    setup = machine.set_up("Gemfile.lock", "Cargo.lock")
    assert setup.carried == ["Cargo.lock"]
    assert [item.fix for item in setup.left_out] == ["--carry Gemfile.lock"]


def test_an_environment_that_cannot_come_is_named(machine):
    machine.has({".conda/environments.txt": "/opt/conda/envs/science\n"})
    machine.has({"environment.yml": "name: science\n", "venv/pyvenv.cfg": ""}, machine.repo)
    assert [item.fix for item in machine.set_up().left_out] == ["conda activate science"]
    machine.has({"VIRTUAL_ENV": f"{machine.repo}/venv"})
    assert [item.fix for item in machine.set_up().left_out] == ["add /venv to .gitignore"]


def test_cargo_gets_the_settings_that_shape_its_output_and_no_variables(machine):
    config = f'[build]\nrustflags = ["-g"]\ntarget-dir = "/all"\n[env]\nKEY = "{TOKEN}"\n'
    config += '[target."cfg(unix)"]\nlinker = "cc"\n'
    machine.has({".cargo/config.toml": config})
    machine.has({"Cargo.toml": ""}, machine.repo)
    inside = tomllib.loads(machine.set_up().files[".cargo/config.toml"])
    assert inside == {"build": {"rustflags": ["-g"]}, "target": {"cfg(unix)": {"linker": "cc"}}}


@pytest.mark.parametrize(
    ("chosen", "carried"), [("gems", ["gems/ruby/3.3.0"]), ("config/master.key", []), ("private", [])]
)
def test_a_committed_bundle_path_carries_only_installed_gems(machine, chosen, carried):
    machine.has({"Gemfile": "", ".bundle/config": f'BUNDLE_PATH: "{chosen}"\n'}, machine.repo)
    files = ("gems/ruby/3.3.0/specifications/a.gemspec", "gems/notes", "config/master.key", "private/ruby/x/a.rb")
    machine.has(dict.fromkeys(files, "x"), machine.repo)
    assert machine.set_up("gems", "config/master.key", "private").carried == carried


def test_a_pnpm_store_in_the_checkout_is_carried_without_what_lies_beside_it(machine):
    files = {"pnpm-lock.yaml": "", "node_modules/.modules.yaml": f"storeDir: {machine.repo}/private/v10\n"}
    machine.has({**files, "private/v10/files/a": "", "private/notes": ""}, machine.repo)
    assert machine.set_up("node_modules", "private").carried == ["private/v10"]


@pytest.mark.parametrize(
    ("tool", "given", "file"),
    [
        ("npm", {".npmrc": f"@co:registry={URL}?a\n"}, ".npmrc"),
        ("npm", {".npmrc": "@co:registry=${UNSET}\n"}, ".npmrc"),
        ("pnpm", {".config/pnpm/rc": f"registry={URL}?a\n"}, ".config/pnpm/rc"),
        ("uv", {"UV_DEFAULT_INDEX": f"{URL}?a"}, ".config/uv/uv.toml"),
        ("uv", {".config/uv/uv.toml": '[pip]\nindex-url = "file:///mirror"\n'}, ".config/uv/uv.toml"),
    ],
)
def test_a_tool_whose_index_is_left_out_does_not_turn_to_its_default_one(machine, tool, given, file):
    machine.has(given)
    assert "https://left-out.invalid/" in machine.packages(tool).home_files[file]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_gradle_property_may_go_on_in_the_next_line(machine, end):
    lines = (
        "# C:\\",
        "org.gradle.jvmargs=-Xmx2g \\",
        "  -Xss4m",
        "signingKey=a\\",
        f"  {TOKEN}==",
        "org.gradle.a=\\\\",
        "",
    )
    machine.has({".gradle/gradle.properties": end.join(lines)})
    (item,) = machine.packages("gradle").left_out
    assert item.what == "gradle's properties signingKey"
    inside = machine.set_up().files[".gradle/gradle.properties"]
    assert inside == "org.gradle.jvmargs=-Xmx2g -Xss4m\norg.gradle.a=\\\\\n"


@pytest.mark.parametrize(("manifest", "lock"), [("Gemfile", "Gemfile.lock"), ("gems.rb", "gems.locked")])
@pytest.mark.parametrize(("section", "home"), [("GEM\n", "/tmp/gems"), ("GIT\n", None), ("GIT\r\n", None)])
def test_a_bundle_with_git_dependencies_keeps_its_gem_home(machine, manifest, lock, section, home):
    machine.has({manifest: "", lock: section}, machine.repo)
    assert machine.set_up().variables.get("GEM_HOME") == home
