"""The `completions` command. Each shell's script only passes the line back to us, so it never goes out of date."""

import argparse
import os
import re
from collections.abc import Callable
from typing import Any

from agentguard import paths
from agentguard.cli import arguments, output, parser
from agentguard.client import connection
from agentguard.errors import AgentGuardError

_Offers = dict[str, str]  # completion -> its description

# Each passes the words up to the cursor, the last being the one to complete. It gets a line for each offer,
# with a tab before the description; or one line that leaves the work to the shell.
_FILES, _COMMAND = ":files", ":command"
_SCRIPTS = {
    "bash": r"""_agentguard() {
    local words=() offers=() offer i line=${COMP_LINE:0:COMP_POINT} before
    # Not COMP_WORDS, which is also split at = and :
    read -a words <<< "$line"
    [[ $line == *[^\\][[:space:]] ]] && words+=("")
    before=${words[-1]%"${words[-1]##*[=:]}"}
    while IFS=$'\t' read -r offer _; do
        offers+=("$offer")
    done < <(command agentguard completions bash -- "${words[@]:1}" 2>/dev/null)
    COMPREPLY=()
    case ${offers[0]-} in
        :files) compopt -o default ;;
        :command) compopt -o default; mapfile -t COMPREPLY < <(compgen -c -- "$2") ;;
        *) for i in "${!offers[@]}"; do printf -v "COMPREPLY[$i]" %q "${offers[i]#"$before"}"; done ;;
    esac
}
complete -F _agentguard agentguard""",
    "zsh": r"""#compdef agentguard
_agentguard() {
    local -a offers
    offers=(${(f)"$(command agentguard completions zsh -- "${(@Q)words[2,CURRENT]}" 2>/dev/null)"})
    case ${offers[1]-} in
        :files) _files ;;
        :command) _command_names -e ;;
        *) offers=("${(@)${(@)${(@)offers//\\/\\\\}//:/\\:}/$'\t'/:}"); _describe agentguard offers ;;
    esac
}
if [[ ${zsh_eval_context[-1]} == loadautofunc ]]; then _agentguard "$@"; else compdef _agentguard agentguard; fi""",
    "fish": r"""function __agentguard
    set -l word (commandline -ct)
    set -l words (commandline -opc) (string unescape -- "$word"; or echo)
    set -l offers (command agentguard completions fish -- $words[2..] 2>/dev/null)
    switch "$offers[1]"
        case :files
            __fish_complete_path "$word"
        case :command
            complete -C "$word"
        case '*'
            string join \n -- $offers
    end
end
complete -c agentguard -f -a '(__agentguard)'""",
}
# A sandbox chooses the held paths, and no shell is trusted to quote other characters than these.
_HARMLESS = re.compile(r"[\w./@+,= -][\w./@+,:= -]*")
_ONLY_RUNNING = ("attach", "publish", "exec")


def completions(args: argparse.Namespace) -> int:
    if not args.words:
        output.out(*_SCRIPTS[args.shell].split("\n"))
        return 0
    *before, word = args.words
    found = offers(before, word)
    if isinstance(found, str):
        output.out(found)
        return 0
    for one, what in found.items():
        if one.startswith(word) and _HARMLESS.fullmatch(one):
            print(one, output.cut("".join(filter(str.isprintable, what)), 70), sep="\t")
    return 0


def offers(before: list[str], word: str) -> _Offers | str:
    """Return the completions for `word`, or a marker that tells the shell to complete files or commands itself."""
    if not before:
        return {"--help": "list the commands", "--version": "print it"} if word[:1] == "-" else parser.summaries()
    name, *given = before
    if name not in parser.summaries():
        return {}
    actions = [one for one in parser.parser_of(name)._actions if one.help != argparse.SUPPRESS]
    flags = {flag: one for one in actions for flag in one.option_strings}
    places = [one for one in actions if not one.option_strings]
    filled: list[str] = []
    wants_value, flags_ended = None, False
    for one in given:
        if wants_value:
            wants_value = None
        elif one == "--" and not flags_ended:
            flags_ended = True
        elif one.startswith("-") and not flags_ended:
            wants_value = flags[one] if one in flags and flags[one].nargs != 0 else None
        else:
            # From the command on, the flags are its own.
            flags_ended |= bool(places[len(filled) :]) and places[len(filled)].nargs == argparse.REMAINDER
            filled.append(one)
    if wants_value:
        return _values(name, wants_value, filled)
    if word.startswith("-") and not flags_ended:
        flag, equals, _ = word.partition("=")
        if not equals:
            return {flag: one.help or "" for flag, one in flags.items()}
        values = _values(name, flags[flag], filled) if flag in flags else {}
        return values if isinstance(values, str) else {f"{flag}={value}": what for value, what in values.items()}
    if "--" in given and parser.takes_command(name):
        return _COMMAND if given[-1] == "--" else _FILES
    if places and (len(filled) < len(places) or places[-1].nargs in ("+", "*")):
        return _values(name, places[min(len(filled), len(places) - 1)], filled)
    if flags_ended:
        return _COMMAND if len(filled) == len(places) and given[-1] == "--" else _FILES
    return {}


def _values(command: str, action: argparse.Action, filled: list[str]) -> _Offers | str:
    if action.choices:
        return dict.fromkeys(map(str, action.choices), "")
    if action.dest == "name":
        return {}  # a new one
    sources: dict[object, Callable[[], _Offers | str]] = {
        "TASK": lambda: {
            task["name"]: f"{task['state']}: {' '.join(task['command'])}"
            for task in _ask("list")
            if task["name"] not in filled and (task["state"] == "running" or command not in _ONLY_RUNNING)
        },
        "ID": lambda: {one["id"]: f"{one['task']}: {one['kind']} {one['subject']}" for one in _ask("approvals")},
        "PATH": lambda: _held(filled) if command == "release" else _FILES,
        "B": lambda: dict.fromkeys(arguments.BACKENDS, ""),
        "P": _profiles,
        "AGENT": _profiles,
        "REV": _revisions,
        "FILE": lambda: _FILES,
        "COMMAND": lambda: _COMMAND,
    }
    return sources.get(action.metavar, dict)()


def _ask(operation: str) -> list[dict[str, Any]]:
    """Ask the daemon for a list, but do not start one if there is no state database yet."""
    try:
        return list(connection.ask(operation)) if os.path.exists(f"{paths.data_dir(os.environ)}/state.db") else []
    except AgentGuardError:
        return []


def _held(filled: list[str]) -> _Offers:
    tasks = (task for task in _ask("list") if task["name"] == filled[0])
    return {path: "held" for task in tasks for path in task["held"] if path not in filled[1:]}


def _profiles() -> _Offers:
    folders = filter(os.path.isdir, (paths.shipped("profiles"), f"{paths.config_dir(os.environ)}/profiles"))
    return {name[:-5]: "" for folder in folders for name in sorted(os.listdir(folder)) if name.endswith(".toml")}


def _revisions() -> _Offers:
    import subprocess

    from agentguard.util.search_path import SearchPath

    if not (git := SearchPath.of_process().which("git")):
        return {}
    command = [git, "for-each-ref", "--format=%(refname:short)", "refs/heads", "refs/tags", "refs/remotes"]
    return dict.fromkeys(subprocess.run(command, capture_output=True, text=True, errors="replace").stdout.split(), "")
