"""Match a command against the rules."""

import pytest

from agentguard.policy import commands
from agentguard.policy.schema import CommandsPolicy


@pytest.mark.parametrize(
    ("path", "argv", "action"),
    [
        ("/usr/bin/terraform", ["terraform", "apply", "-x"], "ask"),
        ("./terraform", ["other", "apply"], "ask"),
        ("/tmp/copy", ["terraform", "apply"], "ask"),
        ("/usr/bin/terraform", ["terraform", "plan"], "allow"),
        ("/usr/bin/terraform", ["terraform"], "allow"),
        ("/usr/bin/terraform", ["terraform", "apply", "known"], "allow"),
        ("/usr/bin/terraform", ["terraform", "destroy"], "deny"),
        ("/tmp/copy", ["terraform", "plan"], "deny"),
        ("/opt/tools/[x]", ["x"], "allow"),
        ("/opt/tools/x", ["x"], "deny"),
    ],
)
def test_how_a_command_is_matched(path, argv, action):
    rules = CommandsPolicy(
        allow=("terraform *", "terraform apply known", "/opt/tools/[x]"),
        ask=("terraform apply*",),
        deny=("terraform destroy*",),
        unknown="deny",
    )
    assert commands.decide(rules, path, argv, whole=True).action == action
    assert commands.decide(rules, path, argv, whole=False).action != "ask"
