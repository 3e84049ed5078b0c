"""The quarantine refuses a malformed pack."""

import hashlib
import zlib

import pytest

from agentguard.errors import AgentGuardError
from agentguard.gate.quarantine import Quarantine
from agentguard.git.command import Git

from support.user import write


def pack_of(*objects):
    """A pack of (type, data, what precedes the data), written here since git would not write these."""
    body = b""
    for kind, data, prefix in objects:
        size, head = len(data) >> 4, [kind << 4 | len(data) & 15]
        while size:
            head[-1] |= 0x80
            head.append(size & 0x7F)
            size >>= 7
        body += bytes(head) + prefix + zlib.compress(data)
    pack = b"PACK" + (2).to_bytes(4) + len(objects).to_bytes(4) + body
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
    store = Quarantine(Git("git", str(user.repo), user.env), str(user.place / "store"), str(user.repo / ".git"))
    with pytest.raises(AgentGuardError, match=reason):
        store.receive(str(write(user.place / "pack", BAD_PACKS[reason])), BLOB.hex())
