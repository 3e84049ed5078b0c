"""Whom the proxy trusts, and whom programs in a sandbox are told to trust."""

import functools
import os
import re
import ssl
from collections.abc import Iterable, Mapping

from agentguard import paths
from agentguard.errors import Failure

# Variables that name the whole set of roots, for OpenSSL, Python, curl, git, Go and Rust.
BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT")
# This one names roots to add.
EXTRA_VARIABLE = "NODE_EXTRA_CA_CERTS"

_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def _certificates(path: str) -> str:
    """The certificates alone: a PEM file may hold a private key too."""
    with open(path, "rb") as file:
        content = file.read()
    if content.startswith(b"\x30\x82"):
        return ssl.DER_cert_to_PEM_cert(content)
    return "".join(f"{found}\n" for found in _CERTIFICATE.findall(content.decode("latin-1").replace("\r", "")))


def system_roots() -> str:
    return next((_certificates(path) for path in _SYSTEM_BUNDLES if os.path.exists(path)), "")


def extra_roots(files: Iterable[str], env: Mapping[str, str]) -> str:
    found = ""
    for path in (paths.expand(file, env) for file in files):
        try:
            certificates = _certificates(path)
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates or "none")
        except ssl.SSLError:
            raise Failure(f"network.extra_ca: {path} holds no certificate.", "Name a PEM or DER file.") from None
        except OSError as error:
            raise Failure(f"network.extra_ca: cannot read {path}: {error.strerror}.", "Correct the path.") from None
        found += certificates
    return found


@functools.lru_cache(maxsize=4)
def client_context(roots: str) -> ssl.SSLContext:
    """Shared between tasks, since loading the system's roots takes tens of milliseconds."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    if roots:
        context.load_verify_locations(cadata=roots)
    return context
