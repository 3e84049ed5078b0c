"""The TLS client's roots."""

import ssl

from agentguard.proxy.tls import ca_bundle
from agentguard.proxy.tls.ca import CertificateAuthority


def test_a_preloaded_context_gives_no_caller_a_root_that_it_did_not_name(monkeypatch):
    system, first, second = (CertificateAuthority().certificate for _ in range(3))
    monkeypatch.setattr(ca_bundle, "system_roots", lambda: system)
    ca_bundle.preload_system_roots()
    for roots in ([second], [system, first], [system, second], [system]):
        trusted = ca_bundle.client_context("".join(roots)).get_ca_certs(binary_form=True)
        assert set(trusted) == set(map(ssl.PEM_cert_to_DER_cert, roots))
