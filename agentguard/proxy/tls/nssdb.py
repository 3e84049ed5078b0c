"""Builds an NSS certificate database of roots, since Chromium reads no PEM file, and no variable names one.

The database is SQLite, with a row for each PKCS #11 object and a column for each attribute. It is a read-only token
beside the task's own database, which stays as NSS makes it.
"""

import contextlib
import hashlib
import re
import ssl
from collections.abc import Iterator

from cryptography import x509

DIRECTORY = "nssdb"
FILE = f"{DIRECTORY}/cert9.db"

# From pkcs11t.h and NSS's pkcs11n.h.
_CLASS, _TOKEN, _PRIVATE, _LABEL, _VALUE, _MODIFIABLE = 0x0, 0x1, 0x2, 0x3, 0x11, 0x170
_CERTIFICATE_TYPE, _ISSUER, _SERIAL_NUMBER, _SUBJECT, _ID = 0x80, 0x81, 0x82, 0x101, 0x102
_NSS_EMAIL, _SERVER_AUTH, _STEP_UP_APPROVED, _SHA1_HASH = 0xCE534352, 0xCE536358, 0xCE536360, 0xCE5363B4
_OTHER_PURPOSES = (0xCE536359, 0xCE53635A, 0xCE53635B)
_CERTIFICATE, _X_509, _NSS_TRUST, _TRUSTED_DELEGATOR, _MUST_VERIFY_TRUST = 0x1, 0x0, 0xCE534353, 0xCE534352, 0xCE534353
_COLUMNS = (
    _CLASS, _TOKEN, _PRIVATE, _LABEL, _VALUE, _MODIFIABLE, _CERTIFICATE_TYPE, _ISSUER, _SERIAL_NUMBER, _SUBJECT, _ID,
    _NSS_EMAIL, _SERVER_AUTH, _STEP_UP_APPROVED, _SHA1_HASH, *_OTHER_PURPOSES,
)  # fmt: skip


def _objects(der: bytes) -> Iterator[dict[int, bytes]]:
    """Yield a certificate's object, and the object that trusts it to vouch for servers."""
    certificate, digest = x509.load_der_x509_certificate(der), hashlib.sha1(der, usedforsecurity=False)
    serial = certificate.serial_number.to_bytes(certificate.serial_number.bit_length() // 8 + 1, signed=True)
    both = {
        _TOKEN: b"\1",
        _PRIVATE: b"\0",
        _MODIFIABLE: b"\0",
        _LABEL: digest.hexdigest().encode(),
        _ISSUER: certificate.issuer.public_bytes(),
        _SERIAL_NUMBER: bytes([0x02, len(serial)]) + serial,
    }
    kind = {_CLASS: _CERTIFICATE.to_bytes(4), _CERTIFICATE_TYPE: _X_509.to_bytes(4)}
    yield both | kind | {_VALUE: der, _SUBJECT: certificate.subject.public_bytes(), _ID: digest.digest()}
    trust = dict.fromkeys(_OTHER_PURPOSES, _MUST_VERIFY_TRUST.to_bytes(4)) | {
        _SERVER_AUTH: _TRUSTED_DELEGATOR.to_bytes(4)
    }
    yield both | trust | {_CLASS: _NSS_TRUST.to_bytes(4), _SHA1_HASH: digest.digest(), _STEP_UP_APPROVED: b"\0"}


def of(bundle: str) -> bytes:
    """Return a cert9.db that trusts the certificates of a PEM bundle, but for those that only OpenSSL can read."""
    import sqlite3  # a runner imports this module, and has no other use for it

    rows = []
    for pem in re.findall(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----", bundle):
        with contextlib.suppress(ValueError, x509.InvalidVersion):
            rows += [tuple(map(one.get, _COLUMNS)) for one in _objects(ssl.PEM_cert_to_DER_cert(pem))]
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        database.execute(f"CREATE TABLE nssPublic (id PRIMARY KEY, {', '.join(f'a{one:x}' for one in _COLUMNS)})")
        insert = f"INSERT INTO nssPublic VALUES (?{', ?' * len(_COLUMNS)})"
        database.executemany(insert, ((number, *row) for number, row in enumerate(rows, 1)))
        return database.serialize()


def home_files(home: str, directory: str) -> dict[str, str]:
    """Return the list of modules by which NSS opens the database in `directory` too."""
    own = re.sub(r"['\\]", r"\\\g<0>", f"{home}/.pki/nssdb")
    roots = f"configdir='sql:{directory}' tokenDescription='agentguard' flags=readOnly,noKeyDB"
    module = f"name=NSS Internal PKCS #11 Module\nparameters=configdir='sql:{own}'\nNSS=Flags=internal,critical\n"
    more = f"name=agentguard\nparameters={roots}\n"
    return {".pki/nssdb/pkcs11.txt": f"library=\n{module}\nlibrary=libsoftokn3.so\n{more}\n"}
