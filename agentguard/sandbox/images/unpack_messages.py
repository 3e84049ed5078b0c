"""What the daemon and the jail that unpacks an image say to each other."""

from typing import Annotated

import msgspec

ROOT = "/root-of-image"
BAD_IMAGE_FIX = "The image is damaged, or made to do harm. Tell whoever made it."

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Text = Annotated[str, msgspec.Meta(max_length=1000)]


class UnpackSource(msgspec.Struct):
    """A layer, which has a `diff_id`; or else a tarball or a directory of the user's own."""

    path: str
    diff_id: str | None = None
    without: list[str] = []  # paths in the root


class UnpackRequest(msgspec.Struct, kw_only=True):
    """Apply the sources to the root. With none, make safe what a build has left there."""

    sources: list[UnpackSource]
    max_bytes: int
    max_files: int
    max_ratio: int
    free_bytes: int  # of the disk


class UnpackProgress(msgspec.Struct, tag_field="event", tag="progress"):
    done: _Count
    total: _Count


class UnpackFailure(msgspec.Struct, tag_field="event", tag="failed"):
    reason: _Text
    fix: _Text = ""


class UnpackResult(msgspec.Struct, tag_field="event", tag="done"):
    digest: _Text  # the jail's own word
    size: _Count
    skipped: _Count = 0  # members of the user's own source that were unsafe or unreadable
