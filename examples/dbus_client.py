#!/usr/bin/python3
"""What an editor's extension does, in a terminal: start a task, watch it, answer it, review it and merge it.

    cd my-repo && /usr/bin/python3 dbus_client.py claude -p "fix the tests"

It needs pydbus: python3-pydbus on Debian, Ubuntu and Fedora.
"""

import codecs
import os
import sys
import threading

from gi.repository import GLib
from pydbus import SessionBus

NAME = "org.agentguard.Daemon1"
PATIENCE = 3600  # a start or a merge can take longer than D-Bus's usual 25 seconds


def show(text, end="\n"):
    """All that comes from a task is untrusted. Here that means escape sequences; in an editor, markup."""
    text = text.replace("\r\n", "\n")
    print("".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text), end=end, flush=True)


def confirm(question):
    show(f"{question} [y/N] ", end="")
    return sys.stdin.readline().strip().lower() == "y"


def copy_output(daemon, name, log, done):
    """To a file, as an editor would to a pane. Beside our questions, the task could forge one."""
    cursor, ended, decoder = "", False, codecs.getincrementaldecoder("utf-8")("replace")
    try:
        while not ended:
            data, cursor, ended = daemon.ReadOutput(name, cursor)
            print(decoder.decode(bytes(data)), end="", file=log, flush=True)
    finally:
        GLib.idle_add(done)


def run(daemon, argv):
    loop = GLib.MainLoop()

    def on_approval(approval):
        if approval["task"] == name and approval["kind"] != "release":
            show(f"{name} asks: {approval['kind']} {approval['subject']}\n{approval['detail']}\n{approval['why']}")
            allow = confirm("Allow it once?")
            try:
                daemon.Resolve(approval["id"], allow, "once")
            except GLib.Error as error:
                if f"{NAME}.Error.NoSuchApproval" not in error.message:  # it was answered elsewhere
                    raise

    # Subscribe first, so that nothing is missed. The signals wait until the loop runs.
    with daemon.ApprovalRequested.connect(on_approval):
        name = daemon.StartTask(os.getcwd(), argv, {"columns": GLib.Variant("i", 120)}, timeout=PATIENCE)
        path = os.path.join(GLib.dir_make_tmp("agentguard-XXXXXX"), "output")
        show(f"Started {name}. Its output goes to {path}")
        with open(path, "w") as log:
            threading.Thread(target=copy_output, args=(daemon, name, log, loop.quit), daemon=True).start()
            loop.run()
    return name


def review(daemon, name):
    task = daemon.GetTask(name)
    show(f"{name} is {task['state']}, with status {task.get('exit_code')}.")
    show(daemon.GetDiff(name, timeout=PATIENCE))
    if task["held"]:
        diff, reasons, token = daemon.ShowRelease(name, ["."])
        show("".join(f"held: {path}: {why}\n" for path, why in reasons.items()) + diff)
        if confirm("Release these?"):
            task = daemon.Release(name, token, timeout=PATIENCE)
    if "branch" in task and confirm(f"Merge {task['branch']}?"):
        outcome = daemon.MergeTask(name, "merge", {}, timeout=PATIENCE)
        show(f"Merged into {outcome['checkout']}.")


def main():
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    try:
        daemon = SessionBus().get(NAME)
        review(daemon, run(daemon, sys.argv[1:]))
    except GLib.Error as error:
        show(error.message)
        sys.exit(1)


if __name__ == "__main__":
    main()
