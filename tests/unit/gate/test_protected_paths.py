"""Match paths against the protected patterns."""

import pytest

from agentguard.gate import protected_paths


@pytest.mark.parametrize(
    ("path", "protected"),
    [
        ("a/.ENVRC", True),
        (".en\u200cvrc", True),
        (".github/workflows/a/b.yml", True),
        ("pkg/.claude/settings.local.json", True),
        ("x\n/.envrc", True),
        ("my.envrc", False),
        (".env.example", False),
        (".github/CODEOWNERS", False),
        (".claude/notes.md", False),
        ("only/*.txt", True),
        ("only/a.txt", False),
        ("deep/only/*.txt", False),
    ],
)
def test_patterns(path, protected):
    rules = protected_paths.Patterns(
        [*protected_paths.listed("protected"), protected_paths.Rule(protected_paths.literal("only/*.txt"), "named")]
    )
    assert bool(rules.reason(path)) == protected
