"""Schedule reads fairly among connections."""

import asyncio
import itertools
import socket

from agentguard.proxy import limits
from agentguard.proxy.streams import FairScheduler, Plain


def test_however_many_connections_are_ready_a_task_reads_only_a_few_before_others_run():
    async def reads_before_another_runs():
        turns, pairs = FairScheduler(), [socket.socketpair() for _ in range(100)]
        for _, theirs in pairs:
            theirs.send(b"x")
        reading = [asyncio.create_task(Plain(ours, turns).read()) for ours, _ in pairs]
        counts = [0]
        while counts[-1] < len(pairs):
            await asyncio.sleep(0)
            counts.append(sum(job.done() for job in reading))
        for end in itertools.chain(*pairs):
            end.close()
        return max(later - earlier for earlier, later in itertools.pairwise(counts))

    assert asyncio.run(reads_before_another_runs()) <= limits.READS_A_TURN
