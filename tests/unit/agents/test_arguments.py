"""Merge a profile's flags with the user's, at a start and at a resume."""

import shlex

import pytest

from agentguard.agents import arguments
from agentguard.policy.load import load

SKIP = "--dangerously-skip-permissions"
BYPASS = "--dangerously-bypass-approvals-and-sandbox"
GO_ON = "'Continue from where you left off.'"


def agent_of(argv):
    return load({"HOME": "/nonexistent"}, None, argv[0], None, {}).policy.agent


@pytest.mark.parametrize(
    ("command", "added", "left_out"),
    [
        ("claude --permission-mode plan", "--settings", SKIP),
        ("claude -p x --permission-mode=acceptEdits", "--settings", SKIP),
        ("claude --restricted", "--settings", SKIP),
        ("claude -p -- --permission-mode", SKIP, ""),
        (f"claude --append-system-prompt {SKIP}", SKIP, ""),
        ("claude --system-prompt --settings=x", "--settings", ""),
        ("codex --yolo exec x", "--no-daemon", f"{BYPASS} --sandbox"),
        ("codex -a never exec x", "danger-full-access", BYPASS),
        ("codex -aon-request", "danger-full-access", BYPASS),
        ("codex exec -c approval_policy=never x", "danger-full-access", BYPASS),
        ("codex exec -sread-only x", "--no-daemon", f"{BYPASS} --sandbox"),
        ("codex exec '--config=sandbox_mode = \"read-only\"' x", "--no-daemon", f"{BYPASS} --sandbox"),
        ("codex exec --approve-for-me x", "--no-daemon", f"{BYPASS} --sandbox"),
        ("codex exec -c model=x -- --yolo", BYPASS, "--sandbox"),
        ("gemini -dy", "", "--yolo"),
        ("gemini --approvalMode plan", "", "--yolo"),
        ("gemini --no-yolo", "", "--yolo"),
        ("gemini -p -y", "--yolo", ""),
        ("opencode run --no-auto x", "", "--auto=true"),
        ("opencode run -- --auto", "--auto=true", ""),
        ("copilot --yolo", "--disable-builtin-mcps", "--allow-all"),
        ("aider -m --no-gitignore", "--no-gitignore", ""),
    ],
)
def test_a_profiles_flag_is_left_out_only_for_a_flag_that_clashes(command, added, left_out):
    argv = shlex.split(command)
    result = arguments.arguments(agent_of(argv), argv)
    ours, theirs = result[1 : len(result) - len(argv) + 1], result[len(result) - len(argv) + 1 :]
    assert theirs == argv[1:]
    assert set(added.split()) <= set(ours)
    assert set(left_out.split()).isdisjoint(ours)


@pytest.mark.parametrize(
    ("command", "resumed"),
    [
        ("claude -p x --model=opus --effort max", f"claude --continue --print {GO_ON} --model=opus --effort max"),
        ("claude -cp x --permission-mode plan", f"claude --continue --print {GO_ON} --permission-mode plan"),
        ("claude --tools Read Grep --session-id 1 x", "claude --continue --tools Read Grep"),
        ("claude --add-dir=a 'the prompt'", "claude --continue --add-dir=a"),
        ("claude --system-prompt -p -- --model x", "claude --continue --system-prompt -p"),
        ("codex exec -mo3 x", f"codex exec -mo3 resume --last {GO_ON}"),
        ("codex -a never e x -p w --oss -c a=b", f"codex -a never exec -p w --oss -c a=b resume --last {GO_ON}"),
        ("codex --new-option value exec x", f"codex exec resume --last {GO_ON}"),
        ("codex -p exec --model o3", "codex resume --last -p exec --model o3"),
        ("codex resume e", "codex resume --last"),
        ("codex 'exec=1 is wrong'", "codex resume --last"),
        ("gemini -dm=flash -p '--model=x'", f"gemini --resume latest --prompt {GO_ON} -m=flash"),
        ("gemini -i -p --approval-mode plan", "gemini --resume latest --approval-mode plan"),
        ("opencode --prompt run --agent plan", "opencode --continue --agent plan"),
        ("opencode run -ma/b --variant max -- -m x", f"opencode run --continue {GO_ON} -ma/b --variant max"),
        ("copilot -sp --model --deny-tool a b", f"copilot --continue --prompt {GO_ON} --deny-tool a b"),
        ("aider --sonnet -mfix --weak-m x", f"aider --restore-chat-history --message {GO_ON} --sonnet --weak-m x"),
        ("aider --lint file --editor vi", "aider --restore-chat-history"),
    ],
)
def test_a_resume_repeats_the_flags_that_choose_what_runs_and_no_word_of_the_prompt(command, resumed):
    argv = shlex.split(command)
    assert arguments.continuation(agent_of(argv), argv) == shlex.split(resumed)
