"""The rules of seccomp.toml, and the numbers of the system calls that they name."""

import tomllib
from pathlib import Path

import pyseccomp

from agentguard.sandbox.jail.child import seccomp

RULES = tomllib.loads(Path(seccomp.__file__).with_name("seccomp.toml").read_text())
NUMBERS = {
    name: number
    for group in RULES["allow"] + RULES["refuse"]
    for name in group["calls"].split()
    if (number := pyseccomp.resolve_syscall(pyseccomp.system_arch(), name)) >= 0
}


def named(kind, **equal):
    groups = (group for group in RULES[kind] if all(group.get(key, False) == value for key, value in equal.items()))
    return [name for group in groups for name in group["calls"].split() if name in NUMBERS]
