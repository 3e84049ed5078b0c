"""A stand-in for an agent. It appends each prompt to `prompts.txt`, and waits at gates that a test opens."""

import os
import sys
import termios
import time


def show(text):
    print(f"\x1b[H\x1b[J{text}", end="", flush=True)


def obey(prompt):
    with open("prompts.txt", "a") as file:
        print(prompt, file=file)
    verb, _, rest = prompt.partition(" ")
    show("busy")
    time.sleep(0.6)
    if verb == "ask":
        termios.tcflush(0, termios.TCIFLUSH)
        show("Delete <b>everything</b>?\n1. Yes\n[dialog]")
    while verb in ("ask", "hold") and not os.path.exists(f"/tmp/{rest}"):
        time.sleep(0.05)
    while verb == "flicker":
        for screen in ("Approve it?\n[dialog]", "ready>", "busy"):
            show(screen * 50)
            time.sleep(0.01)
    if verb == "ask":
        os.set_blocking(0, False)
        try:
            obey(f"typed into the dialog: {os.read(0, 100)}")
        except BlockingIOError:
            pass
        os.set_blocking(0, True)


if "-p" in sys.argv:
    obey(sys.argv[-1])
    print(f"\nanswered {sys.argv[-1]}")
else:
    show("ready>")
    for line in sys.stdin:
        obey(line.strip())
        show(f"* did {line.strip()}\nready>")
