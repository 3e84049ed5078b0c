"""Warnings about code, from its text alone. They are for the reader: the sandbox is what confines it."""

import ast
import re
import warnings
from collections.abc import Iterator

from agentguard.sdk.results import CodeWarning

MAX_WARNINGS = 50

# By kind: what it does, and the names, each with all that is below it.
_RISKS = {
    "process": (
        "starts or signals processes",
        "subprocess pty os.system os.popen os.fork os.forkpty os.kill os.killpg os.posix_spawn os.posix_spawnp "
        "os.execl os.execle os.execlp os.execv os.execve os.execvp os.execvpe os.spawnl os.spawnv "
        "asyncio.create_subprocess_exec asyncio.create_subprocess_shell",
    ),
    "network": (
        "uses the network",
        "socket http.client http.server urllib.request ftplib smtplib requests httpx aiohttp urllib3 paramiko "
        "asyncio.open_connection asyncio.start_server",
    ),
    "delete": ("deletes files", "shutil.rmtree os.remove os.unlink os.rmdir os.removedirs os.truncate"),
    "dynamic": (
        "runs code that is not in this text",
        "eval exec compile __import__ importlib.import_module runpy pickle.load pickle.loads marshal.loads",
    ),
    "native": ("calls native code", "ctypes cffi"),
    "environment": ("reads variables that may hold keys", "os.environ os.environb os.getenv"),
}
_KINDS = {name: kind for kind, (_, names) in _RISKS.items() for name in names.split()}

# JavaScript is not parsed, so these match in comments and strings too.
_MODULE = r"""(?<=["'`:])(?:{})(?=["'`])"""
_JAVASCRIPT = {
    "process": _MODULE.format("child_process|cluster") + r"|\bprocess\.kill\b",
    "network": _MODULE.format("net|tls|dgram|http2|https?") + r"|(?<![.\w])(?:fetch|WebSocket)(?=\()",
    "delete": r"(?<=\.)(?:rm|rmdir|unlink|truncate)(?:Sync)?(?=\()",
    "dynamic": _MODULE.format("vm") + r"|(?<![.\w])(?:eval|Function)(?=\()",
    "native": r"\bprocess\.(?:dlopen|binding)\b",
    "environment": r"\bprocess\.env\b",
}


def javascript_warnings(code: str) -> list[CodeWarning]:
    """Find risky names in JavaScript."""
    pattern = re.compile("|".join(f"(?P<{kind}>{names})" for kind, names in _JAVASCRIPT.items()))
    found = dict.fromkeys(
        CodeWarning(kind, number, f"{match[0]} {_RISKS[kind][0]}")
        for number, line in enumerate(code.split("\n"), 1)
        for match in pattern.finditer(line)
        if (kind := match.lastgroup)
    )
    return list(found)[:MAX_WARNINGS]


class WarningVisitor:
    """Finds risky names in Python code. It remembers imports between calls, as the interpreter does."""

    def __init__(self) -> None:
        self._imported: dict[str, str] = {}

    def warnings(self, code: str) -> list[CodeWarning]:
        try:
            with warnings.catch_warnings(action="ignore"):
                nodes = list(ast.walk(ast.parse(code)))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return []  # the interpreter will say why
        for node in nodes:
            self._imported.update(_bindings(node))
        inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
        found: dict[tuple[int, str], CodeWarning] = {}
        for node in nodes:
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load) and id(node) not in inner:
                for name, kind in self._risks(node):
                    found[node.lineno, name] = CodeWarning(kind, node.lineno, f"{name} {_RISKS[kind][0]}")
        return [found[key] for key in sorted(found)[:MAX_WARNINGS]]

    def _risks(self, node: ast.expr) -> Iterator[tuple[str, str]]:
        parts: list[str] = []
        while isinstance(node, ast.Attribute):
            parts, node = [node.attr, *parts[:3]], node.value
        if isinstance(node, ast.Name):
            parts = [*self._imported.get(node.id, node.id).split("."), *parts]
            for name in (".".join(parts[:length]) for length in range(1, min(len(parts), 3) + 1)):
                if name in _KINDS:
                    yield name, _KINDS[name]


def _bindings(node: ast.AST) -> Iterator[tuple[str, str]]:
    if isinstance(node, ast.Import):
        yield from ((one.asname, one.name) for one in node.names if one.asname)
    elif isinstance(node, ast.ImportFrom) and node.module:
        for one in node.names:
            if one.name == "*":
                below = (name.rpartition(".") for name in _KINDS)
                yield from ((last, f"{module}.{last}") for module, _, last in below if module == node.module)
            else:
                yield one.asname or one.name, f"{node.module}.{one.name}"
