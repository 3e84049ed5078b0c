"""What leaves the process that runs a cloud's chain, and what is said when it fails."""

import json
import sys

import pytest

from agentguard.credentials.cloud.aws import EXPORT_COMMAND, AwsChain
from agentguard.credentials.cloud.google import GoogleChain
from agentguard.credentials.cloud.sigv4 import SigningKeys
from agentguard.credentials.sources import SecretNotFoundError
from agentguard.errors import AgentGuardError

from support.clouds import Aws


@pytest.fixture
def env(tmp_path):
    return {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin", "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}


def test_only_keys_for_two_days_and_the_named_scopes_leave_the_chain(env):
    exported = json.dumps({"Credentials": {"AccessKeyId": "AKID", "SecretAccessKey": "long-lived-secret"}})
    value = AwsChain("eu-west-1/bedrock", {**env, EXPORT_COMMAND: f"echo '{exported}'"}).read()
    assert "long-lived-secret" not in value
    assert [name.partition("/")[2] for name in SigningKeys.parse(value).keys] == ["eu-west-1/bedrock"] * 2


@pytest.mark.parametrize(
    ("source", "place", "extra"), [(AwsChain, "r/s", "aws"), (GoogleChain, "cloud-platform", "google")]
)
def test_a_missing_library_is_named_with_its_install_line(env, tmp_path, monkeypatch, source, place, extra):
    for name in ("botocore", "google"):
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError")
    monkeypatch.setattr(sys, "path", [sys.path[0], str(tmp_path), *sys.path[1:]])
    with pytest.raises(AgentGuardError, match="which is not installed") as failure:
        source(place, env).read()
    assert failure.value.fix.endswith(f"pipx install --force '.[{extra}]'")


@pytest.mark.slow
def test_a_chain_that_has_nothing_names_the_login(env, place, serve):
    def fix_of(source):
        with pytest.raises(SecretNotFoundError) as failure:
            source.read()
        return failure.value.fix

    assert "aws configure" in fix_of(AwsChain("r/s", env))
    assert "list-profiles" in fix_of(AwsChain("nobody@r/s", env))
    assert "application-default login" in fix_of(GoogleChain("cloud-platform", env))
    aws = Aws(None)
    env["HOME"] = str(place)
    env |= aws.log_in(place, serve(aws.portal), hours=-1)
    assert fix_of(AwsChain("work@r/s", env)) == "Run `aws sso login --profile work`"
