"""A task's certificate authority. Its key exists only in memory, and ends with the task."""

import datetime
import ipaddress
import os
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from agentguard.policy.hosts import is_address
from agentguard.util.fds import memory_file

_VALID_FOR = datetime.timedelta(days=365)
_CLOCK_SLACK = datetime.timedelta(days=1)
_MAX_CACHED = 64  # a wildcard among a credential's hosts allows any number of names


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


class CertificateAuthority:
    """Issues a server certificate for each intercepted host."""

    def __init__(self, pem: str | None = None) -> None:
        """Make a new authority, or load the one whose `pem` this is."""
        self._contexts: dict[str, ssl.SSLContext] = {}
        if pem:
            key = serialization.load_pem_private_key(pem.encode(), None)
            assert isinstance(key, ec.EllipticCurvePrivateKey)
            self._key, self._name = key, x509.load_pem_x509_certificate(pem.encode()).subject
            self.certificate = pem[: pem.index("-----BEGIN", 1)]
        else:
            self._key = ec.generate_private_key(ec.SECP256R1())
            self._name = _name(f"agentguard task {os.urandom(4).hex()}")
            self.certificate = self._sign(self._draft(self._name, self._key, is_authority=True)).decode()

    @property
    def pem(self) -> str:
        """Return the certificate, followed by its private key."""
        return self.certificate + _private_pem(self._key).decode()

    def _draft(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, *, is_authority: bool
    ) -> x509.CertificateBuilder:
        """Build an unsigned certificate with every extension that strict verifiers demand, Python 3.13 among them."""
        now = datetime.datetime.now(datetime.UTC)
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SLACK)
            .not_valid_after(now + _VALID_FOR)
            .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
            .add_extension(_usage(signs_certificates=is_authority), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )

    def _sign(self, draft: x509.CertificateBuilder) -> bytes:
        return draft.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    def server_context(self, host: str) -> ssl.SSLContext:
        if host not in self._contexts:
            if len(self._contexts) >= _MAX_CACHED:
                self._contexts.clear()
            self._contexts[host] = self._new_context(host)
        return self._contexts[host]

    def _new_context(self, host: str) -> ssl.SSLContext:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.IPAddress(ipaddress.ip_address(host)) if is_address(host) else x509.DNSName(host)
        certificate = self._sign(
            self._draft(_name(host[:64]), key, is_authority=False)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # `ssl` loads keys only from files, and this one must never be on a disk.
        with memory_file(certificate + _private_pem(key)) as file:
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context
