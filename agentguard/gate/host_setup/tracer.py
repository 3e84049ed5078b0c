"""Follows the user's commands and scripts to the files of a repository that they run or load."""

import glob
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from agentguard import paths
from agentguard.gate.host_setup import manifests, python, shell
from agentguard.gate.host_setup.context import MAX_MATCHES, PLACES, Context, read_text
from agentguard.gate.protected_paths import Rule, literal
from agentguard.gate.python_imports import ImportRoot

REASON_END = " runs or loads it"
PATH_VARIABLES = frozenset({"PATH", "PYTHONPATH", *PLACES["variables"]["paths"]})
SYSTEM_DIRECTORIES = ("/usr/bin", "/usr/sbin", "/usr/lib", "/usr/libexec", "/usr/share", "/bin", "/sbin", "/nix/store")
_MAX_OUTSIDE_SCRIPTS = 200  # of each source
_MAX_DEPTH = 24
# Outside the repository a larger script counts as an installed program, and is read only if it names the repository.
_SMALL_SCRIPT_BYTES = 16 * 1024

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)\+?=(.*)", re.DOTALL)
_KEYWORDS = re.compile(r"[!{}]|if|then|elif|else|do|while|until|and|or|not|export|local|readonly|declare|typeset")
# Programs that run the command which follows their options.
_WRAPPERS = re.compile(r"exec|command|builtin|eval|env|time|nice|nohup|sudo|timeout|xargs|stdbuf|setsid|flock|npx|bunx")
_RUNNERS = re.compile(r"uv|poetry|pipenv|pdm|hatch|bundle|pnpm|yarn|npm|mise|direnv|conda|go|deno|bun")
# Options of wrappers and runners whose value may be the next word.
_VALUE_OPTION = re.compile(r"-[CIdgknpsu]|--(?:with[\w-]*|group|extra|package|project|python|env-file|dir\w*|cwd|name)")
# lefthook's hook tries these only if it finds no lefthook.
_LEFTHOOK_FALLBACK = re.compile(r"\b(?:bundle exec|yarn|pnpm|uv run) (?=lefthook )")
_SHELLS = re.compile(r"(?:ba|da|z|k|a|fi)?sh|\.|source|source_env\w*|dotenv\w*")
_PYTHONS = re.compile(r"(?:python|pypy)[\d.]*")
_INTERPRETERS = re.compile(r"node|nodejs|tsx|ts-node|perl|ruby|php|lua|luajit|Rscript|java|pwsh|tclsh")
_FILE_OPTION = re.compile(r"--(?:config|config-file|rcfile|file|require|import|loader)")
_PRELOAD_OPTION = re.compile(r"(?:-[rI]|--(?:require|import|(?:experimental-)?loader)=?|-javaagent:)(.*)", re.DOTALL)
_QUOTED = re.compile(r""""([^"\n]{1,500})"|'([^'\n]{1,500})'""")
_FULL_PATH = re.compile(r"""(?<![\w./])(?:~|%h|\$\{?\w+\}?)?/[^\s"'`;,:()<>|&]+""")
_DATA_EXTENSIONS = (".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".xml", ".md", ".txt")
_EXTENSIONS = ("", ".js", ".cjs", ".mjs", ".ts", ".rb", ".pl", ".lua", "/index.js")


class Tracer:
    """Reads commands and scripts without running them, and collects rules for the repository files that they use."""

    def __init__(self, roots: Iterable[str], env: Mapping[str, str], versions: Callable[[str], Iterable[str]]) -> None:
        """Set up a trace. `roots` are the repository's work trees; `versions` gives other contents a path may get."""
        self.rules: set[Rule] = set()
        self.imports: set[ImportRoot] = set()
        self.root_is_on_path = False
        self.roots = sorted(roots)
        self.env = {**env, "HOME": paths.home(env)}
        self._versions = versions
        self._followed: set[tuple[str, str, bool]] = set()
        self._outside: dict[str, int] = {}

    def relative(self, path: str) -> list[str]:
        """Return the repository's paths that decide what is at `path`: the links on the way, and its end."""
        steps = {*paths.link_chain(path), os.path.normpath(path)}
        found = {step[len(root) + 1 :] for step in steps for root in self.roots if paths.is_within(step, root)}
        return [one for one in found if one.partition("/")[0] != ".git"]

    def hold(self, path: str, source: str, below: str = "") -> None:
        """Hold a file or a whole directory; or only what the pattern `below` matches in it."""
        for one in self.relative(path):
            pattern = f"{literal(one).rstrip('/')}/{below}" if below else literal(one) if one else "/*"
            self.rules.add(Rule(pattern, source + REASON_END))

    def import_root(self, path: str, context: Context) -> None:
        """Record that Python imports from a directory, if it is in the repository."""
        self.imports.update(ImportRoot(one, context.source, context.unattended) for one in self.relative(path))

    def command(self, text: str, context: Context) -> None:
        """Follow shell text."""
        if context.depth < _MAX_DEPTH:
            context = replace(context, depth=context.depth + 1)
            for words in shell.simple_commands(text):
                variables = {**self.env, "PWD": context.cwd, **context.variables}
                self.argv([shell.expand(word, variables) for word in words], context)

    def argv(self, words: list[str], context: Context) -> None:
        """Follow one command, whose words are expanded."""
        while words and ((assigned := _ASSIGNMENT.fullmatch(words[0])) or _KEYWORDS.fullmatch(words[0])):
            if assigned:
                self.assign(assigned[1], assigned[2], context)
            words = words[1:]
        if not words or context.depth >= _MAX_DEPTH:
            return
        program, *arguments = words
        name, context = os.path.basename(program), replace(context, depth=context.depth + 1)
        operands = [word for word in arguments if not word.startswith("-")]
        self._program(program, context)
        if _RUNNERS.fullmatch(name) and (elsewhere := manifests.changed_directory(arguments)):
            context = replace(context, cwd=elsewhere[1])
            operands = [word for word in operands if word != elsewhere[0]]
        if name == "bun" and operands[:1] == ["x"]:
            self.argv(["bunx", *operands[1:]], context)
            return
        manifests.follow(self, name, arguments, context)
        self._arguments(name, arguments, context)
        if _WRAPPERS.fullmatch(name):
            self._wrapped(arguments, context, first_is_file=name == "flock")
        elif _RUNNERS.fullmatch(name) and operands[:1] in (["run"], ["exec"]):
            rest = arguments[arguments.index(operands[0]) + 1 :]
            is_module = name == "uv" and rest[:1] == ["-m"]
            self._wrapped(["python", *rest] if is_module else rest, context, first_is_file=name == "direnv")
            for word in operands[1:]:
                self.operand(word, context, if_exists=not (name == "go" and word.startswith("./")))
        elif _PYTHONS.fullmatch(name) or (shell.UNKNOWN in name and "".join(arguments).startswith("-m")):
            python.follow_command(self, program, arguments, context)
        elif _SHELLS.fullmatch(name) and operands:
            self._shell(arguments, context)
        elif _INTERPRETERS.fullmatch(name):
            self._interpreter(arguments, context)
        else:
            self._builtin(name, operands, context)

    def _wrapped(self, words: list[str], context: Context, *, first_is_file: bool) -> None:
        """Follow the command that comes after a wrapper's own options."""
        for index, (before, word) in enumerate(itertools.pairwise(["", *words])):
            if re.match(r"-|[\d.]+[smh]?$", word):
                continue
            if first_is_file:
                first_is_file = False
                continue
            self.argv(words[index:], context)
            if not _VALUE_OPTION.fullmatch(before):
                return

    def _shell(self, arguments: list[str], context: Context) -> None:
        """Follow the script or the command that a shell is given."""
        is_command = False
        for before, word in itertools.pairwise(["", *arguments]):
            if word.startswith(("-", "+")) or word == "<" or re.fullmatch(r"[-+]\w*[oO]", before):
                is_command = is_command or bool(re.fullmatch(r"-\w*c\w*", word))
            elif is_command:
                self.command(word, context)
                return
            else:
                self.operand(word.removeprefix("<"), context, language="sh")
                return

    def assign(self, name: str, value: str, context: Context) -> None:
        """Record a variable assignment, and follow the entries of a search path such as PATH."""
        context.variables[name] = value
        for entry in value.split(":") if name in PATH_VARIABLES else ():
            for place in self.places(entry, context):
                self.path_variable(name, place, context)

    def path_variable(self, name: str, place: str, context: Context) -> None:
        """Hold what can be run or loaded through one entry of a variable such as PATH."""
        is_root = "" in self.relative(place)
        if name == "PYTHONPATH":
            self.import_root(place, replace(context, unattended=False))
        elif name == "PATH" and is_root:
            self.root_is_on_path = True
        else:
            self.hold(place, context.source, PLACES["variables"]["at_root"].get(name, "") if is_root else "")

    def _builtin(self, name: str, operands: list[str], context: Context) -> None:
        """Follow the shell's and direnv's own commands that name files."""
        if name in ("cd", "pushd") and operands:
            targets = filter(os.path.isdir, self.places(operands[-1], context))
            context.variables["CHANGED_TO"] = os.path.normpath(next(targets, context.cwd))
        elif name in ("PATH_add", "fish_add_path"):
            self.assign("PATH", ":".join(operands), replace(context, variables={}))
        elif name in ("set", "setenv", "path_add") and operands[1:]:
            self.assign(operands[0], ":".join(operands[1:]), context)
        elif name == "for" and operands[2:]:
            context.variables[operands[0]] = operands[2]
        elif name == "alias":
            for word in operands:
                variables = dict(context.variables)  # defining an alias runs no `cd` in it
                self.command(word.partition("=")[2], replace(context, unattended=False, variables=variables))
        elif name == "use" and operands[:1] in (["flake"], ["nix"], ["devenv"]):
            self.hold(context.cwd, context.source, "*.nix")

    def _arguments(self, name: str, arguments: list[str], context: Context) -> None:
        for before, word in itertools.pairwise(["", *arguments]):
            option, _, value = word.partition("=")
            if name == "git" and before in ("-x", "--exec", "-c", "run", "foreach"):
                self.command((value or word).lstrip("!"), context)
            elif _FILE_OPTION.fullmatch(option) and value:
                self.operand(value, context, if_exists=True)
            elif _FILE_OPTION.fullmatch(before) or (before == "-f" and re.fullmatch(r"g?awk|sed|jq|make", name)):
                self.operand(word, context, if_exists=True)
            elif context.any_argument and not (word.startswith("-") and not value):
                self.operand(value or word, context, if_exists=True)

    def places(self, word: str, context: Context) -> list[str]:
        """Return the absolute paths that a word may mean."""
        bases = [context.variables.get("CHANGED_TO"), context.cwd]
        if word.startswith(f"{shell.UNKNOWN}/"):  # most often the script's directory or the repository's root
            word, bases = word[2:], [context.variables.get("SCRIPT_DIR"), *bases]
        if not word or shell.UNKNOWN in word or "\0" in word:
            return []
        return list(dict.fromkeys(os.path.join(base, word) for base in bases if base))

    def operand(self, word: str, context: Context, *, language: str = "", if_exists: bool = False) -> None:
        """Follow a word that names a script, a directory or a glob."""
        has_no_name = not os.path.basename(word).strip(shell.UNKNOWN)
        word = re.sub(rf"(?<=/)([^/]*){shell.UNKNOWN}(?=[^/]*$)", r"\1*", word)
        for place in self.places(word, context):
            if has_no_name and "*" in word and "" in self.relative(os.path.dirname(place)):
                continue  # as in "$root/$file": the script computes this path, and it could be any
            if (wildcard := re.search(r"/[^/]*\*", place)) and not os.path.lexists(place):
                if not if_exists:
                    folder, pattern = place[: wildcard.start()], place[wildcard.start() + 1 :]
                    self.hold(folder or "/", context.source, pattern)
                    matches = glob.iglob(f"{glob.escape(folder)}/{pattern}")
                    for match in itertools.islice(filter(os.path.isfile, matches), MAX_MATCHES):
                        self.script(match, context, language)
            elif os.path.isfile(place) or not (if_exists or os.path.isdir(place)):
                self.script(place, context, language)
            elif not if_exists and all(self.relative(place)):
                self.hold(place, context.source)

    def which(self, program: str, context: Context) -> list[str]:
        """Return the paths at which the shell may find a program."""
        if "/" in program:
            return self.places(program, context)
        folders = context.variables.get("PATH", self.env.get("PATH", os.defpath)).split(":")
        candidates = (os.path.join(context.cwd, folder, program) for folder in folders)
        return list(itertools.islice(filter(os.path.isfile, candidates), 1))

    def _program(self, program: str, context: Context) -> None:
        # A pattern of a `case` stands where a program would.
        for place in self.which(program, context) if re.fullmatch(r"[^*<>]*[^*<>/]", program) else ():
            if not os.path.isdir(place):
                self.script(place, context)

    def _interpreter(self, arguments: list[str], context: Context) -> None:
        words = iter(arguments)
        for word in words:
            if preload := _PRELOAD_OPTION.fullmatch(word):
                value = preload[1] or next(words, "")
                if "/" in value or word.startswith("-I"):
                    self._source_file(value.removeprefix("file://"), context)
            elif re.fullmatch(r"-\w*[eE]|--eval", word):
                self._strings(next(words, ""), context.cwd, context)
                return
            elif not word.startswith("-"):
                self._source_file(word, context)
                return

    def _source_file(self, word: str, context: Context) -> None:
        """Follow a file that may be named without its extension."""
        self.operand(word, context, language="other")
        for extension in _EXTENSIONS[1:]:
            self.operand(word + extension, context, language="other", if_exists=True)

    def _strings(self, code: str, folder: str, context: Context) -> None:
        """Follow the strings of a program that look like a relative import or like a command."""
        for text in {double or single for double, single in _QUOTED.findall(code)}:
            for extension in _EXTENSIONS if text.startswith(("./", "../")) else ():
                self.operand(os.path.join(folder, text + extension), context, language="other", if_exists=True)
            first = text.partition(" ")[0]
            is_program = any(os.path.isfile(one) and os.access(one, os.X_OK) for one in self.places(first, context))
            if is_program or (first != text and re.fullmatch(r"(ba)?sh|python3?|node", first)):
                self.command(text, context)

    def is_first_visit(self, key: str, context: Context) -> bool:
        count = len(self._followed)
        self._followed.add((key, context.cwd, context.unattended))
        return len(self._followed) > count

    def texts(self, path: str) -> list[str]:
        """Return the text of a file and of its other versions, leaving out binary ones."""
        others = (text.removeprefix("\ufeff") for one in self.relative(path) if one for text in self._versions(one))
        return [text for text in dict.fromkeys((read_text(path), *others)) if text and "\0" not in text[:80]]

    def script(self, path: str, context: Context, language: str = "") -> None:
        """Hold a program or a sourced file, and follow what it runs. Without `language`, its first line tells."""
        self.hold(path, context.source)
        real = paths.link_chain(path)[-1]
        is_system = any(paths.is_within(real, folder) for folder in SYSTEM_DIRECTORIES)
        if is_system or not self.is_first_visit(f"{path}\0{language}", context):
            return
        is_outside = not any(paths.is_within(real, root) for root in self.roots)
        for text in self.texts(path):
            if is_outside and context.depth > 1 and not any(os.path.basename(root) in text for root in self.roots):
                self._outside[context.source] = count = self._outside.get(context.source, 0) + 1
                if count > _MAX_OUTSIDE_SCRIPTS or len(text) > _SMALL_SCRIPT_BYTES:
                    continue
            self._script_text(text, path, context, language)

    def _script_text(self, text: str, path: str, context: Context, language: str) -> None:
        shebang = text.partition("\n")[0][2:].split() if text.startswith("#!") else []
        interpreter = next((word for word in shebang if not re.fullmatch(r"(.*/)?env|-.*", word)), "sh")
        name, folder = os.path.basename(interpreter), os.path.dirname(paths.link_chain(path)[-1])
        if not language:
            is_data = not shebang and path.endswith(_DATA_EXTENSIONS)
            is_shell = _SHELLS.fullmatch(name) and not path.endswith(_EXTENSIONS[1:]) and not is_data
            guessed = "python" if path.endswith(".py") else "sh" if is_shell else "other"
            language = "python" if _PYTHONS.fullmatch(name) else guessed
        outer = context.variables.get("SCRIPT_DIR")
        context.variables["SCRIPT_DIR"] = os.path.dirname(path)
        context = replace(context, any_argument=False)
        self._program(interpreter, context)
        if language == "sh":
            has_lefthook = "call_lefthook()" in text and self._has_lefthook(context)
            self.command(_LEFTHOOK_FALLBACK.sub("", text) if has_lefthook else text, context)
        else:
            self._strings(text, folder, context)
        if language == "python":
            python.follow_code(self, text, [folder], interpreter, context)
        context.variables["SCRIPT_DIR"] = outer or ""

    def _has_lefthook(self, context: Context) -> bool:
        installed = os.path.join(context.cwd, "node_modules/lefthook/bin/index.js")
        return bool(self.which("lefthook", context)) or os.path.isfile(installed)

    def mentions(self, text: str, context: Context) -> None:
        """Follow the files of the repository that a text in any language names by their full paths."""
        for word in set(_FULL_PATH.findall(text)):
            path = shell.expand(word.replace("%h", "~"), self.env)
            if path.startswith("/") and self.relative(path):
                self.operand(path, context, if_exists="*" not in path)
