"""Run coding agents unattended, each in its own worktree and sandbox, without trusting them."""

__version__ = "0.2.0"
__all__ = [
    "AsyncSandbox",
    "AsyncTaskClient",
    "ChangedFile",
    "CheckOutcome",
    "CodeError",
    "CodeResult",
    "CodeWarning",
    "Cost",
    "DaemonLostError",
    "Diff",
    "Entry",
    "ExecResult",
    "MergeOutcome",
    "Outcome",
    "PythonError",
    "PythonResult",
    "RichResult",
    "Sandbox",
    "SandboxError",
    "TaskClient",
    "TaskError",
    "TaskEvent",
    "TaskInfo",
    "Variable",
    "WasmResult",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agentguard.sdk.aio import AsyncSandbox
    from agentguard.sdk.results import (
        CodeError,
        CodeResult,
        CodeWarning,
        Entry,
        ExecResult,
        Outcome,
        PythonError,
        PythonResult,
        RichResult,
        SandboxError,
        Variable,
        WasmResult,
    )
    from agentguard.sdk.sandbox import Sandbox
    from agentguard.sdk.tasks.aio import AsyncTaskClient
    from agentguard.sdk.tasks.client import TaskClient
    from agentguard.sdk.tasks.results import (
        ChangedFile,
        CheckOutcome,
        Cost,
        DaemonLostError,
        Diff,
        MergeOutcome,
        TaskError,
        TaskEvent,
        TaskInfo,
    )
else:

    def __getattr__(name: str) -> object:
        """Import the SDK's names lazily, since every command imports this package."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        own = {
            "Sandbox": "sandbox",
            "AsyncSandbox": "aio",
            "TaskClient": "tasks.client",
            "AsyncTaskClient": "tasks.aio",
        }
        modules = [own[name]] if name in own else ["results", "tasks.results"]
        loaded = (__import__(f"agentguard.sdk.{module}", fromlist=[name]) for module in modules)
        return next(getattr(module, name) for module in loaded if hasattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
