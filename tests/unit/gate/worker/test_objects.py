"""The worker refuses a malformed pack."""

import hashlib
import os
import zlib

import pytest

from agentguard.errors import AgentGuardError
from agentguard.gate import worker_messages as messages
from agentguard.gate.worker import objects
from agentguard.gate.worker.link import Link
from agentguard.git import packs
from agentguard.git.command import Git, make_bare
from agentguard.protocol.frames import BlockingChannel

from support.user import write


def pack_of(*entries):
    """A pack of (type, data, what precedes the data), written here since git would not write these."""
    body = b""
    for kind, data, prefix in entries:
        size, head = len(data) >> 4, [kind << 4 | len(data) & 15]
        while size:
            head[-1] |= 0x80
            head.append(size & 0x7F)
            size >>= 7
        body += bytes(head) + prefix + zlib.compress(data)
    pack = b"PACK" + (2).to_bytes(4) + len(entries).to_bytes(4) + body
    return pack + hashlib.sha1(pack).digest()


BLOB = hashlib.sha1(b"blob 1\0x").digest()
BAD_PACKS = {
    "signature mismatch": b"not a pack at all",
    "early EOF": pack_of((3, b"x" * 100, b""))[:-25],
    "more than 2000000 objects": b"PACK" + (2).to_bytes(4) + (2**31).to_bytes(4),
    "hasDotdot": pack_of((3, b"x", b""), (2, b"100644 ..\0" + BLOB, b"")),
    "hasDotgit": pack_of((3, b"x", b""), (2, b"100644 git~1\0" + BLOB, b"")),
    "duplicateEntries": pack_of((3, b"x", b""), (2, (b"100644 a\0" + BLOB) * 2, b"")),
    "did not receive expected object": pack_of((2, b"100644 a\0" + BLOB, b"")),
    # A delta that declares a result of 32 GiB.
    "over limit": pack_of((3, b"x", b""), (7, b"\x01\x80\x80\x80\x80\x80\x01\x01y", BLOB)),
    "lacks the commit": pack_of((3, b"x", b"")),
}


@pytest.mark.parametrize("reason", BAD_PACKS)
def test_a_bad_pack_is_refused_with_the_reason(user, reason):
    make_bare(store := str(user.place / "store"), {})
    git = packs.limited(Git("git", store, user.env).own(store))
    pack = write(user.place / "pack", BAD_PACKS[reason])
    with open(os.devnull, "wb") as daemon, pytest.raises(AgentGuardError, match=reason):
        objects.index_pack(
            Link(BlockingChannel(daemon.fileno()), git, str(user.place)), messages.IndexPack(pack.name, tip=BLOB.hex())
        )
