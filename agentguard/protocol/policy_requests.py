"""The requests about policy, trust, approvals, audit logs and alerts."""

from agentguard.protocol.control import Caller, Request, TaskRequest

# Policy and approvals


class ShowPolicy(Request, tag="policy"):
    """Return the policy that a task started by this caller would get."""

    caller: Caller
    profile: str | None = None


class ListAgents(Request, tag="list-agents"):
    """List the agents that have a profile and are on the caller's PATH."""

    caller: Caller


class CheckPolicy(Request, tag="check-policy"):
    """Check the caller's policy files."""

    caller: Caller


class TaskPolicy(TaskRequest, tag="task-policy"):
    """Return a task's frozen policy and its protected paths."""


class ShowUntrusted(Request, tag="untrusted"):
    """Return what the repository's policy file asks for that needs the user's trust, or else its devcontainer.json."""

    caller: Caller
    devcontainer: bool = False


class Trust(Request, tag="trust"):
    """Trust a repository's policy file that has this digest. For a devcontainer.json, `repository` is its path."""

    repository: str
    digest: str


class ExplainUrl(Request, tag="explain"):
    """Say what the policy decides on an HTTP request."""

    caller: Caller
    url: str
    method: str = "GET"
    profile: str | None = None


class ExplainPath(Request, tag="explain-path"):
    """Say whether a task would see a path, and whether the gate would hold it."""

    caller: Caller
    path: str
    profile: str | None = None


class ListApprovals(Request, tag="approvals"):
    """Return the open questions."""


class Resolve(Request, tag="resolve"):
    """Answer a question. `by` and `process` go into the audit log."""

    id: str
    allow: bool
    scope: str = "once"
    by: str = "a client"
    process: int | None = None


# Audit logs and alerts. A log outlives its task.


class AuditFiles(Request, tag="audit-files"):
    """List the logs of all tasks that have had this name."""

    name: str


class AuditVerify(Request, tag="audit-verify"):
    """Verify one name's logs, or all logs."""

    name: str | None = None


class AuditRemove(Request, tag="audit-remove"):
    """Delete the logs of the removed tasks that had this name."""

    name: str


class ListAlerts(Request, tag="alerts"):
    """Return the alerts of one task, or of all."""

    name: str | None = None


class FollowAlerts(Request, tag="follow-alerts"):
    """Send the past and the new alerts of one task, or of all."""

    name: str | None = None
