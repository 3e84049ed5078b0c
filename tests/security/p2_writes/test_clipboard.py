"""A task's output cannot set or read the user's clipboard."""

import pytest


@pytest.mark.parametrize("allowed", [True, False])
def test_a_real_terminals_clipboard_is_set_only_if_the_user_allows_it(user, terminal, allowed):
    user.config(f"terminal.clipboard = {str(allowed).lower()}")
    tmux = terminal()
    tmux("set-option", "-s", "set-clipboard", "on")
    tmux.type(rf"""{user.program} run printf '\033]52;c;c3RvbGVu\007do''ne\n'""")
    tmux.expect("done")
    assert ("stolen" in tmux("list-buffers")) == allowed
