"""The commonest command loads next to nothing, and its short cuts agree with the long way."""

import sys


def test_a_plain_run_imports_none_of_the_slow_modules(user):
    user.ag("ls")
    start = "import sys; from agentguard.cli.main import main; main(); print(*sys.modules)"
    before = user.call(sys.executable, "-Pc", "import sys; print(*sys.modules)").stdout.split()
    after = user.call(sys.executable, "-Pc", start, "run", "true").stdout.split()
    assert "agentguard.cli.run" in after
    assert {"argparse", "asyncio", "msgspec", "socket", "typing"} & set(after) <= set(before)
