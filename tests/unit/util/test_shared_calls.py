import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentguard.util.shared_calls import SharedCalls

from support.user import wait_for


def test_those_who_ask_during_a_call_share_the_next_one():
    shared, numbers, begun, go_on = SharedCalls(), itertools.count(1), threading.Event(), threading.Event()

    def work():
        begun.set()
        go_on.wait()
        return next(numbers)

    with ThreadPoolExecutor(4) as pool:
        asked = [pool.submit(shared.call, "key", work)]
        begun.wait()
        asked += [pool.submit(shared.call, "key", work) for _ in range(3)]
        try:
            wait_for(lambda: shared._keys["key"].callers == 4)
            assert shared.call("other", lambda: "its own") == "its own"
        finally:
            go_on.set()
    assert [one.result() for one in asked] == [1, 2, 2, 2]
    with pytest.raises(ZeroDivisionError):
        shared.call("key", lambda: 1 / 0)
    assert (shared.call("key", work), shared._keys) == (3, {})
