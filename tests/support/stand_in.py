"""Installs `fake_agent.py` as the agent `fake`."""

from pathlib import Path

from support.user import write

PROFILE = r"""
[agent]
command = "fake"
resume = ["--continue"]
unattended = ["-p"]
resume_unattended = ["--continue", "-p", "Continue."]
options = ["-p VALUE"]

[agent.activity]
prompt = ["-p"]
asking = ['\[dialog]\Z']
working = ['busy\Z']
idle = ['ready>\Z']
message = ['^\* (.*)']
"""


def install(user):
    source = Path(__file__).with_name("fake_agent.py").read_text()
    user.add_to_path(write(user.place / "tools/bin/fake", f"#!/usr/bin/python3\n{source}", 0o755).parent)
    write(user.home / ".config/agentguard/profiles/fake.toml", PROFILE)
