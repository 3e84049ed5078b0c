"""The root certificates that the proxy trusts, and those that programs in a sandbox are given."""

import contextlib
import functools
import os
import re
import ssl
import stat
import threading
from collections.abc import Iterable, Mapping

from agentguard import paths
from agentguard.errors import AgentGuardError
from agentguard.proxy.tls import jks, nssdb
from agentguard.proxy.tls.ca import CertificateAuthority

BUNDLE, ADDED, KEYSTORE = "ca-bundle.pem", "ca-added.pem", "cacerts"
# For programs that bring roots of their own. Node's names roots to add, and the others name them all.
VARIABLES = dict.fromkeys(
    (
        "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "CARGO_HTTP_CAINFO",
        "AWS_CA_BUNDLE", "NIX_SSL_CERT_FILE", "DENO_CERT", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    ),
    BUNDLE,
) | {"NODE_EXTRA_CA_CERTS": ADDED}  # fmt: skip

SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
)
_MAX_BYTES = 4 * 1024 * 1024
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")

_preloaded: dict[str, ssl.SSLContext] = {}  # by the roots that it has
_loading = threading.Lock()


def _certificates(path: str) -> str:
    """Return only the certificates in a file, as PEM: the file may hold a private key too."""
    status = os.stat(path)
    return _read(path, status.st_ino, status.st_ctime_ns) if stat.S_ISREG(status.st_mode) else ""


@functools.lru_cache(maxsize=16)
def _read(path: str, *version: int) -> str:
    with open(path, "rb") as file:
        content = file.read(_MAX_BYTES)
    if content.startswith(b"\x30\x82"):
        return ssl.DER_cert_to_PEM_cert(content)
    return "".join(f"{found}\n" for found in _CERTIFICATE.findall(content.decode("latin-1").replace("\r", "")))


@functools.lru_cache(maxsize=16)
def _checked(certificates: str) -> str:
    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates or "none")
    return certificates


@functools.lru_cache(maxsize=16)
def _beyond(known: str, certificates: str) -> str:
    """Return the certificates that are not among the known ones."""
    squeezed = "".join(known.split())
    return "".join(f"{one}\n" for one in _CERTIFICATE.findall(certificates) if "".join(one.split()) not in squeezed)


def extra_roots(files: Iterable[str], env: Mapping[str, str]) -> str:
    """Read and validate the files of `network.extra_ca`, and return their certificates as PEM."""
    found = ""
    for path in (paths.expand(file, env) for file in files):
        try:
            found += _checked(_certificates(path))
        except ssl.SSLError:
            raise AgentGuardError(
                f"network.extra_ca: {path} holds no certificate.", "Name a PEM or DER file."
            ) from None
        except OSError as error:
            raise AgentGuardError(
                f"network.extra_ca: cannot read {path}: {error.strerror}.", "Correct the path."
            ) from None
    return found


def system_roots() -> str:
    return next((_certificates(path) for path in SYSTEM_BUNDLES if os.path.exists(path)), "")


class TrustStore:
    """One task's trusted roots, and its certificate authority if it intercepts TLS."""

    def __init__(
        self, extra_ca: Iterable[str], tools_ca: Iterable[str], env: Mapping[str, str], *, intercepts: bool
    ) -> None:
        """Collect the roots. Those that the caller's variables and tools name are trusted too, as they are outside."""
        system = system_roots()
        self._system, self._extra = system, extra_roots(extra_ca, env)
        for path in dict.fromkeys((*tools_ca, *(env.get(name, "") for name in VARIABLES))):
            with contextlib.suppress(OSError):
                if os.path.isabs(path) and (more := _beyond(system + self._extra, _certificates(path))):
                    self._extra += _checked(more)
        self.roots = system + self._extra
        self.authority = CertificateAuthority() if intercepts else None
        self._added = self._extra + (self.authority.certificate if self.authority else "")

    def server_context(self, host: str) -> ssl.SSLContext:
        assert self.authority is not None
        return self.authority.server_context(host)

    @property
    def adds(self) -> bool:
        """Tell whether programs inside need any root beyond the system's own."""
        return bool(self._added)

    def write(self, directory: str) -> None:
        """Write the CA bundles, the Java keystore and the NSS database for a sandbox, if there are roots to add."""
        if not self.adds:
            return
        os.makedirs(os.path.join(directory, nssdb.DIRECTORY), exist_ok=True)
        bundle, added = (self._system + self._added).encode(), self._added.encode()
        stores = {KEYSTORE: jks.of(self._system, self._added), nssdb.FILE: nssdb.of(self._added)}
        for name, content in {BUNDLE: bundle, ADDED: added, **stores}.items():
            with open(os.path.join(directory, name), "wb") as file:
                file.write(content)


def usual_places(env: Mapping[str, str]) -> dict[str, str]:
    """Map each host file where programs look for roots by default to the generated file that replaces it."""
    places = dict.fromkeys(SYSTEM_BUNDLES, BUNDLE) | dict.fromkeys(jks.places(env), KEYSTORE)
    return {os.path.realpath(path): name for path, name in places.items() if os.path.isfile(path)}


def preload_system_roots() -> None:
    """Load the system's roots, which takes tens of milliseconds, for the first `client_context` of each later fork."""
    if (roots := system_roots()) not in _preloaded:
        _preloaded.clear()
        _preloaded[roots] = _with_roots(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), roots)


def client_context(roots: str) -> ssl.SSLContext:
    """Return a TLS client context that trusts only these roots. It is cached."""
    with _loading:
        return _client_context(roots)


@functools.lru_cache(maxsize=4)
def _client_context(roots: str) -> ssl.SSLContext:
    loaded = next(filter(roots.startswith, _preloaded), "")
    context = _preloaded.pop(loaded, None) or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return _with_roots(context, roots.removeprefix(loaded))


def _with_roots(context: ssl.SSLContext, roots: str) -> ssl.SSLContext:
    if roots:
        context.load_verify_locations(cadata=roots)
    return context
