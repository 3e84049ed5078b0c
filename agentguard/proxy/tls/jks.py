"""Builds a Java keystore of roots, since Java reads no PEM file, and prints a notice if given options by variable.

The format is JKS, which every release reads, with the default password or with none.
"""

import base64
import functools
import hashlib
import os
import re
import shutil
import struct
from collections.abc import Mapping

_MAGIC, _VERSION, _TRUSTED_CERTIFICATE = 0xFEEDFEED, 2, 2
_SEAL = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"
_DISTRIBUTIONS = ("/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts", "/var/lib/ca-certificates/java-cacerts")


def _text(text: str) -> bytes:
    return struct.pack("!H", len(text)) + text.encode()


@functools.lru_cache(maxsize=4)
def _entries(bundle: str) -> frozenset[bytes]:
    found = (base64.b64decode(text) for text in re.findall(r"BEGIN CERTIFICATE-----([^-]+)", bundle))
    return frozenset(
        struct.pack("!I", _TRUSTED_CERTIFICATE)
        + _text(hashlib.sha256(certificate).hexdigest()[:32])
        + bytes(8)  # when it was added
        + _text("X.509")
        + struct.pack("!I", len(certificate))
        + certificate
        for certificate in found
    )


def of(*bundles: str) -> bytes:
    """Return a JKS keystore of the certificates in the PEM bundles."""
    entries = frozenset[bytes]().union(*map(_entries, bundles))
    content = struct.pack("!III", _MAGIC, _VERSION, len(entries)) + b"".join(entries)
    return content + hashlib.sha1(_SEAL + content, usedforsecurity=False).digest()


def places(env: Mapping[str, str]) -> list[str]:
    """Return the paths where the user's Java runtimes may keep their keystores."""
    program = shutil.which("java", path=env.get("PATH", ""))
    homes = {env.get("JAVA_HOME", ""), os.path.dirname(os.path.dirname(os.path.realpath(program))) if program else ""}
    inner = ("lib/security/cacerts", "jre/lib/security/cacerts")
    return [*_DISTRIBUTIONS, *(f"{home}/{name}" for home in homes if os.path.isabs(home) for name in inner)]
