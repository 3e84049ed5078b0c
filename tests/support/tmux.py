"""A real terminal with a real shell in it."""

import os
import time

from support.user import need, wait_for


class Tmux:
    def __init__(self, user, rows=30, columns=100):
        need("tmux")
        self._user = user
        self._socket = user.place / f"tmux-{os.urandom(3).hex()}"
        self._marks = 0
        shell = f"env PS1='host$ ' PATH={os.path.dirname(user.program)}:$PATH bash --norc --noprofile"
        self("-f", os.devnull, "new-session", "-d", "-x", columns, "-y", rows, shell, env={"SHELL": "/bin/sh"})
        self.expect("host$")

    def __call__(self, *args, **options):
        return self._user.call("tmux", "-u", "-S", self._socket, *args, **options).stdout

    def screen(self, *flags):
        return self("capture-pane", "-p", "-J", *flags)

    def expect(self, text, seconds=30):
        wait_for(lambda: text in self.screen(), seconds, lambda: f"No {text!r} on:\n{self.screen()}")
        return self.screen()

    def expect_prompt(self):
        wait_for(lambda: self.screen().rstrip().endswith("host$"), explain=self.screen)

    def press(self, *keys):
        self("send-keys", *keys)

    def type(self, line, pause=0):
        self("send-keys", "-l", line)
        if pause:
            self.expect(line[-5:])
            time.sleep(pause)
        self.press("Enter")

    def resize(self, rows, columns):
        self("resize-window", "-x", columns, "-y", rows)

    def flags(self, *names):
        return self("display", "-p", " ".join(f"#{{{name}}}" for name in names)).split()

    def close(self):
        self("kill-server", status=None)
