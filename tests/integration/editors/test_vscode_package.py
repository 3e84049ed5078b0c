"""The VS Code extension's own checks, and the D-Bus methods that were made for it."""

import contextlib
import os

import pytest

from support import stand_in
from support.bus import Bus, BusError
from support.vscode import npm_run


@pytest.mark.parametrize("script", ["check", "test"])
def test_the_extension_passes(place, script):
    npm_run(script, place)


def test_an_editor_gets_the_agents_whole_files_and_the_command_to_attach_with(user):
    stand_in.install(user)
    user.commit({"long": "".join(f"{number}\n" for number in range(100))})
    with contextlib.closing(Bus(user)) as bus:
        client = bus.client()
        only_fake = {"env": {"PATH": str(user.place / "tools/bin")}}
        assert client.ListAgents(only_fake) == [{"profile": "fake", "command": "fake"}]
        assert client.ListAgents({"env": {"PATH": os.devnull}}) == []

        user.background("sed -i s/^50$/fifty/ long; echo x >.envrc; echo ready; sleep 600")
        for _ in ("running", "ended"):
            diff, notes = client.GetReview("t", 100_000_000)
            assert "@@ -1,100 +1,100 @@\n 0\n" in diff
            assert list(notes["held"]) == [".envrc"]
            assert "@@ -51 +51 @@\n-50\n+fifty\n" in client.GetReview("t", 0)[0]
            client.StopTask("t")
        with pytest.raises(BusError, match=r"InvalidArgument.*context cannot be"):
            client.GetReview("t", 2**32 - 1)
        assert "fifty" in user.call(*client.GetStatus()["command"], "diff", "t").stdout
