"""A host that is not allowed, so that a connection to it waits for an approval."""

import pytest

from support.servers import OTHER

ASKING = "network.presets = []"
GET = f"curl -fsS https://{OTHER}/"
HELLO = "hello from the server"


@pytest.fixture
def server(user, serve, certificates):
    """OTHER is there, and not allowed."""
    server = serve(tls=certificates)
    user.defaults(ASKING)
    user.config(f"""# Ada's own.
[network]
extra_ca = ["{certificates.ca}"]  # the office's
resolve = {{ "{OTHER}:443" = "{server.address}" }}
""")
    return server
