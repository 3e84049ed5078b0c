"""Take and list checkpoints, and the rewind that every back end must pass."""

import json

from support.user import wait_for

STATE = "git log --format=%s; git status --short; git symbolic-ref HEAD; git fsck --no-dangling; cat README"
WORK = "echo one > README; git commit -qam one; echo two > README; echo new > new; rm src/app.py; ln -s README link"
WORKED = "one\nfirst\n M README\n D src/app.py\n?? link\n?? new\nrefs/heads/agentguard/{}\ntwo"


def listed(user, name="t"):
    return json.loads(user.ag("checkpoints", name, "--json").stdout)


def take(user, *flags, name="t"):
    return int(user.ag("checkpoints", name, "--take", *flags).stdout)


def then(user, script, name="t", **options):
    return user.ag("resume", name, "--", "sh", "-ec", script, **options).stdout.strip()


class Shell:
    """A running task that does what it is told."""

    def __init__(self, user):
        self.process = user.start("run", "--name", "t", "--", "sh")
        self("true")

    def __call__(self, script):
        self.process.stdin.write(f"{{ {script}; }} 2>&1; echo; echo end\n".encode())
        self.process.stdin.flush()
        lines = []
        while (line := self.process.stdout.readline()) != b"end\n":
            assert line, self.process.stderr.read()
            lines.append(line)
        return b"".join(lines).decode().strip()

    def end(self):
        return self.process.communicate()[1].decode()


def delete_everything_and_rewind(user):
    shell = Shell(user)
    shell(WORK)
    saved = wait_for(lambda: (last := listed(user)[-1])["number"] and "link" in user.ag(
        "checkpoints", "t", last["number"], "--since", 0).stdout and last, 120)  # fmt: skip
    assert saved["cause"] == "auto"
    assert shell("rm -rf .git *; ls -A") == ""
    assert "agentguard checkpoints t" in shell.end()
    assert user.files_on("agentguard/t") == set()
    user.ag("rm", "t", status=125)
    user.ag("rewind", "t", saved["number"])
    assert user.git("log", "--format=%s", "main..agentguard/t") == "Save work left uncommitted\none"
    assert user.files_on("agentguard/t") == {"README", "new", "link"}
    assert user.show("t")["left"] == []
    assert next(one for one in listed(user) if one["current"])["kept"]
    assert then(user, STATE) == WORKED.format("t")
