"""A task whose limits cannot be enforced is stopped, and its user is told why."""

import asyncio
from types import SimpleNamespace

from agentguard.policy.schema import Policy
from agentguard.protocol.run_state import RunState
from agentguard.runner.limit_enforcer import LimitEnforcer


def test_a_watcher_that_fails_stops_the_task_with_an_alert(tmp_path):
    async def reserve():
        return 0

    events = []
    config = SimpleNamespace(policy=Policy(), storage=str(tmp_path / "gone"), run={"limits": {}})
    reporter = SimpleNamespace(state=RunState())
    enforcer = LimitEnforcer(config, None, reporter, lambda _, why: events.append(why), lambda: events.append("stop"))
    asyncio.run(enforcer.run(reserve))
    assert events == ["stop", "it was stopped, since its usage cannot be measured (FileNotFoundError; see daemon.log)"]
