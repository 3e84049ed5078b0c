"""The schedule of automatic checkpoints."""

from agentguard.daemon.watchers.auto_checkpoint import CheckpointSchedule


def test_an_idle_task_is_hardly_looked_at_and_a_busy_one_often():
    def looks(*, busy, watched=False, found=False):
        pace, times = CheckpointSchedule(0), []
        for now in range(5, 86400, 5):
            if now >= busy:
                pace.note_activity(now)
            if pace.is_due(now, watched=watched):
                pace.looked(now, found=found)
                times.append(now)
        return times

    assert looks(busy=86400, watched=True) == []
    assert looks(busy=86400) == [5 * 2**power for power in range(15)]
    assert looks(busy=50000, watched=True)[:5] == [50000, 50010, 50030, 50060, 50090]
    assert looks(busy=50000, watched=True, found=True)[:3] == [50000, 50005, 50010]
