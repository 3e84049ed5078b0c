"""A stand-in for an unattended agent: a shell script, with its prompt in $PROMPT."""

from support.user import write

PROFILE = """
[agent]
command = "{name}"
resume = ["--continue"]
unattended = ["-p"]
resume_unattended = ["--continue", "-p", "Continue."]
options = ["-p VALUE"]
"""
# As Codex does, it repeats its prompt on stderr.
_PRELUDE = r"""#!/bin/sh
for PROMPT; do :; done
printf '%s\n' "$PROMPT" >&2
told() { case $PROMPT in *"$1"*) ;; *) return 1 ;; esac; }
verdict() { echo "$(printf %s "$PROMPT" | grep -o 'VERDICT [0-9a-f]*:' | tail -1) $1"; }
"""


def install(user, script, name="scripted", more=""):
    """The script may call `told TEXT`, and as a verifier `verdict accept` or `verdict reject`."""
    user.add_to_path(write(user.place / "tools/bin" / name, _PRELUDE + script, 0o755).parent)
    write(user.home / f".config/agentguard/profiles/{name}.toml", PROFILE.format(name=name) + more)
