"""Run coding agents unattended, each in its own worktree and sandbox, without trusting them."""

__version__ = "0.2.0"
__all__ = [
    "AsyncSandbox",
    "CodeWarning",
    "Entry",
    "ExecResult",
    "Outcome",
    "PythonError",
    "PythonResult",
    "Sandbox",
    "SandboxError",
    "Variable",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agentguard.sdk.aio import AsyncSandbox
    from agentguard.sdk.results import (
        CodeWarning,
        Entry,
        ExecResult,
        Outcome,
        PythonError,
        PythonResult,
        SandboxError,
        Variable,
    )
    from agentguard.sdk.sandbox import Sandbox
else:

    def __getattr__(name: str) -> object:
        """Import the SDK's names lazily, since every command imports this package."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = {"Sandbox": "sandbox", "AsyncSandbox": "aio"}.get(name, "results")
        return getattr(__import__(f"agentguard.sdk.{module}", fromlist=[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
