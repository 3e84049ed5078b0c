"""Each real tool sets a project up outside. A task must find it ready, and can add a package from the user's mirror."""

import base64
from pathlib import Path
from typing import NamedTuple

import pytest

from agentguard.proxy.tls import jks

from support.mirror import Mirror
from support.servers import Certificates
from support.user import need, secret, write

IGNORED = ".venv\nnode_modules\ntarget\n.pnp.*\n.yarn\n.gradle\nbuild\n__pycache__\n"
PYPROJECT = '[project]\nname = "a"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = ["demo"]\n'
PACKAGE = {"package.json": '{"name": "a", "dependencies": {"demo": "1.0.0"}}'}
NPMRC = "registry=@URL@/npm/\n//@HOST@/npm/:_authToken=@TOKEN@\ncafile=@CA@\n"
EXTENSION = "<extension><groupId>test.example</groupId><artifactId>demo</artifactId><version>1.0</version></extension>"
JAR = "python3 -m zipfile -e ~/.m2/repository/test/example/{0}/1.0/{0}-1.0.jar target; cat target/says.txt"


class Case(NamedTuple):
    program: str
    home: dict
    project: dict
    outside: str  # sets the project up
    test: str  # installs again, as after a clean, and prints `demo works`
    add: str  # prints `extra works`


CASES = {
    "uv": Case(
        "uv",
        {".config/uv/uv.toml": '[[index]]\nurl = "https://ada:@TOKEN@@@HOST@/simple"\ndefault = true\n'},
        {"pyproject.toml": PYPROJECT},
        "uv sync --python /usr/bin/python3",
        ".venv/bin/python -m demo; rm -r .venv; uv run --python /usr/bin/python3 python -m demo",
        "uv add extra; uv run python -m extra",
    ),
    "poetry": Case(
        "poetry",
        {
            ".config/pypoetry/config.toml": '[repositories.co]\nurl = "@URL@/simple"\n',
            ".config/pypoetry/auth.toml": '[http-basic.co]\nusername = "ada"\npassword = "@TOKEN@"\n',
        },
        {
            "pyproject.toml": PYPROJECT
            + '[tool.poetry]\npackage-mode = false\n[[tool.poetry.source]]\nname = "co"\nurl = "@URL@/simple"\n'
        },
        "poetry install",
        "poetry run python -m demo",
        "poetry add extra; poetry run python -m extra",
    ),
    "npm": Case(
        "npm",
        {".npmrc": NPMRC + "audit=false\nupdate-notifier=false\n"},
        PACKAGE,
        "npm install",
        "npm ci; node -r demo -e 0",
        "npm install extra; node -r extra -e 0",
    ),
    "pnpm": Case(
        "pnpm",
        {".config/pnpm/auth.ini": NPMRC},
        PACKAGE,
        "pnpm install",
        "node -r demo -e 0; cp -a node_modules /tmp; rm -r node_modules; pnpm install --offline; node -r demo -e 0;"
        "rm -r node_modules; mv /tmp/node_modules .",
        "pnpm add extra; node -r extra -e 0",
    ),
    "yarn": Case(
        "yarn",
        {
            ".yarnrc.yml": "npmRegistryServer: @URL@/npm\nnpmAlwaysAuth: true\nenableTelemetry: false\n"
            "npmAuthToken: @TOKEN@\n",
            ".yarnrc": 'registry "@URL@/npm/"\ndisable-self-update-check true\n',
            ".npmrc": NPMRC + "always-auth=true\n",
        },
        PACKAGE | {"yarn.lock": ""},
        "yarn install",
        "yarn node -r demo -e 0; rm -rf node_modules; yarn install; yarn node -r demo -e 0",
        "yarn add extra; yarn node -r extra -e 0",
    ),
    "bun": Case(
        "bun",
        {".bunfig.toml": '[install]\nregistry = { url = "@URL@/npm/", token = "@TOKEN@" }\n'},
        PACKAGE,
        "bun install",
        "rm -r node_modules; bun install; bun -e 'require(\"demo\")'",
        "bun add extra; bun -e 'require(\"extra\")'",
    ),
    "go": Case(
        "go",
        {},
        {
            "go.mod": "module a\ngo 1.19\nrequire example.test/demo v1.0.0\n",
            "a.go": 'package main\nimport "example.test/demo"\nfunc main() { println(demo.Says) }\n',
        },
        "go env -w GOPROXY=https://ada:@TOKEN@@@HOST@/go GONOSUMDB=example.test; go mod tidy",
        "go list -deps -f '{{.Dir}}' . | grep demo@ | xargs grep -rh works",
        "go get example.test/extra@v1.0.0; grep -rh works ~/go/pkg/mod/example.test/extra@v1.0.0",
    ),
    "go-build": Case(
        "go",
        {},
        {
            "go.mod": "module a\ngo 1.19\nrequire example.test/demo v1.0.0\n",
            "a_test.go": 'package a\nimport ("testing"; "example.test/demo")\n'
            "func TestA(t *testing.T) { t.Log(demo.Says) }\n",
        },
        "go env -w GOPROXY=https://ada:@TOKEN@@@HOST@/go GOSUMDB=off; go mod tidy",
        "go test -vet=off -v",
        "go get example.test/extra; sed -i s/demo/extra/g a_test.go; go test -vet=off -v",
    ),
    "cargo": Case(
        "cargo",
        {
            ".cargo/config.toml": '[source.crates-io]\nreplace-with = "co"\n[profile.dev]\ndebug = 0\n'
            '[registries.co]\nindex = "sparse+@URL@/cargo/"\ncredential-provider = "cargo:token"\n',
            ".cargo/credentials.toml": '[registries.co]\ntoken = "@TOKEN@"\n',
            ".config/agentguard/profiles/standard.toml": 'filesystem.carry = ["target"]\nnetwork.unknown = "deny"\n',
        },
        {
            "Cargo.toml": '[package]\nname = "a"\nedition = "2021"\n[dependencies]\ndemo = "1"\n',
            "src/lib.rs": '#[test] fn a() { println!("{}", demo::SAYS) }',
        },
        "cargo test --lib",
        "cargo test --lib -- --nocapture 2>/tmp/log; if grep Compiling /tmp/log; then exit 1; fi",
        "echo 'extra = \"1\"' >>Cargo.toml; sed -i s/demo/extra/ src/lib.rs; cargo test --lib -- --nocapture",
    ),
    "maven": Case(
        "mvn",
        {
            ".m2/settings.xml": '<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0"><mirrors><mirror><id>co</id>'
            "<mirrorOf>*</mirrorOf><url>@URL@/maven</url></mirror></mirrors><servers><server><id>co</id>"
            "<username>ada</username><password>@TOKEN@</password></server></servers></settings>"
        },
        {
            # An extension is resolved as a dependency is, and takes no plugin.
            "pom.xml": "<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId><artifactId>a</artifactId>"
            f"<version>1</version><build><extensions>{EXTENSION}</extensions></build></project>"
        },
        "encrypt() { mvn -B $@ | grep -o '{.*}'; };"
        'echo "<settingsSecurity><master>$(encrypt -emp a)</master></settingsSecurity>" >~/.m2/settings-security.xml;'
        'sed -i "s|@TOKEN@|$(encrypt -ep @TOKEN@)|" ~/.m2/settings.xml; mvn -B -q validate',
        "mvn -B -q validate;" + JAR.format("demo"),
        "sed -i s/demo/extra/ pom.xml; mvn -B -q validate;" + JAR.format("extra"),
    ),
    "gradle": Case(
        "gradle",
        {
            ".gradle/init.d/co.gradle": 'allprojects { repositories { maven {\n url = "@URL@/maven"\n'
            ' credentials {\n username = "ada"\n password = findProperty("coPassword")\n }\n} } }\n',
            ".gradle/gradle.properties": "coPassword=@TOKEN@\norg.gradle.daemon=false\n",
        },
        {
            "build.gradle": "configurations { lib }\ndependencies { lib 'test.example:demo:1.0' }\n"
            "def jars = configurations.lib\n"
            "tasks.register('say') { doLast { println zipTree(jars.singleFile).singleFile.text } }\n"
        },
        "gradle -q say $MAVEN_OPTS",
        "gradle -q say",
        "sed -i s/demo/extra/ build.gradle; gradle -q say",
    ),
    "bundler": Case(
        "bundle",
        {},
        {"Gemfile": 'source "https://gems.example.test"\ngem "demo"\n'},
        "bundle config set --global mirror.https://gems.example.test https://ada:@TOKEN@@@HOST@/ruby;"
        "bundle config set --global path ~/gems; bundle install",
        "bundle install; bundle exec ruby -e 'require %(demo)'",
        "bundle add extra; bundle exec ruby -e 'require %(extra)'",
    ),
}
ARCHIVES = (".whl", ".tgz", ".zip", "/download", ".jar", ".gem")
QUICK = ("uv", "go")


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_a_project_that_was_set_up_outside_works_with_no_download_and_can_add_a_package(user, serve, name):
    case, certificates = CASES[name], Certificates(user.place / "own", ["localhost"])
    user.add_to_path(Path(need(case.program)).parent)
    server = serve(mirror := Mirror(token := secret()), certificates)
    mirror.open(f"https://localhost:{server.port}")

    def filled(text):
        text = text.replace("@CA@", str(certificates.ca))
        return text.replace("@URL@", mirror.url).replace("@TOKEN@", token).replace("@HOST@", mirror.url[8:])

    user.defaults('network.unknown = "deny"\n')
    for path, text in case.home.items():
        write(user.home / path, filled(text))
    trusting = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "CARGO_HTTP_CAINFO")
    user.env |= dict.fromkeys(trusting, str(certificates.ca))
    keystore = write(user.place / "cacerts", jks.of(certificates.ca.read_text()))
    java = f"-Duser.home={user.home} -Djavax.net.ssl.trustStore={keystore} -Djavax.net.ssl.trustStorePassword=changeit"
    user.commit({".gitignore": IGNORED} | {path: filled(text) for path, text in case.project.items()})
    user.sh(filled(case.outside), env={"MAVEN_OPTS": java, "GRADLE_OPTS": java})
    user.sh("git add -A; git commit -qm lock --allow-empty; git status")
    keys = [token, base64.b64encode(f"ada:{token}".encode()).decode()]
    patterns = " ".join(f"-e {key[:10]}''{key[10:]}" for key in keys)
    hunt = f"env >/tmp/env; grep -rlF {patterns} ~ /tmp --exclude-dir=go-build || echo searched: $?"
    state = "find . -name agentguard -prune -o -name .git -prune -o -type f -printf '%p %s %T@\\n' | sort"
    before, _ = user.sh(state, cwd=user.home), mirror.served.clear()

    script = f"({case.test}) 2>&1; ({case.add}) 2>&1; {hunt}"
    output = user.inside(script, "--name", "t")

    assert "demo works" in output
    assert "extra works" in output
    assert [path for path in mirror.served if "demo" in path and path.endswith(ARCHIVES)] == []
    assert [path for path in mirror.served if "extra" in path and path.endswith(ARCHIVES)]
    assert output.endswith("searched: 1")
    assert user.sh(state, cwd=user.home) == before
    assert user.show("t")["left_out"] == []
