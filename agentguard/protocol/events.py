"""The daemon's events. On the control socket each is a JSON object, whose key `event` holds its tag."""

from typing import Any

import msgspec

Record = dict[str, Any]  # a task, an approval, an alert or a proxy's decision, as clients see it


class DaemonEvent(msgspec.Struct, tag_field="event"):
    """Something that has happened in the daemon."""


class TaskChanged(DaemonEvent, tag="task"):
    """A task is new, or its record has changed."""

    task: Record

    @property
    def name(self) -> str:
        return str(self.task["name"])

    @property
    def state(self) -> str:
        return str(self.task["state"])


class TaskRemoved(DaemonEvent, tag="removed"):
    """A task has been removed."""

    name: str


class ApprovalChanged(DaemonEvent, tag="approval"):
    """A question is asked, or something has begun or ceased to wait for its answer."""

    approval: Record
    new: bool


class ApprovalResolved(DaemonEvent, tag="resolved"):
    """A question has been answered, or withdrawn, in which case it has no `scope` and no `by`."""

    id: str
    approval: Record
    allowed: bool
    scope: str | None
    by: str | None


class AlertRaised(DaemonEvent, tag="alert"):
    """A task's alert is new, or its count has grown."""

    name: str
    alert: Record


class AuditCopyFailed(DaemonEvent, tag="uncopied"):
    """A record of a task's audit log did not reach journald or syslog."""

    name: str
    to: str


class NetworkActivity(DaemonEvent, tag="network"):
    """A task's proxy has decided on a connection or a request."""

    name: str
    activity: Record
