"""The proxy in a thread of the test's own process, with no daemon or sandbox, and a server that speaks only HTTP/2."""

import asyncio
import os
import socket
import subprocess
import threading

import msgspec
import pytest
import uvloop

from agentguard.credentials.secrets import Secret
from agentguard.policy.schema import Policy
from agentguard.proxy.authorizer import NullObserver
from agentguard.proxy.context import ProxyContext, ProxySettings
from agentguard.proxy.dial import resolve
from agentguard.proxy.git_push import Pushes
from agentguard.proxy.server import Proxy
from agentguard.proxy.task_group import BoundedTaskGroup
from agentguard.proxy.tls.ca_bundle import TrustStore
from agentguard.proxy.upstream_proxy import Upstreams

from support.requirements import need
from support.servers import API

KEY = "canary-0123456789/abcdefghij+klmnopqrstuvwxyz"


@pytest.fixture(params=[True, pytest.param(False, marks=pytest.mark.slow)], ids=["http2", "http1"])
def http2(request):
    return request.param


class Trust(TrustStore):
    """Trusts one CA alone, since the system's roots are slow to load."""

    def __init__(self, ca):
        super().__init__((), (), {}, intercepts=True)
        self.roots = ca.read_text()


class LocalProxy:
    """A proxy with the credential API_KEY for API, which leads to `address`."""

    def __init__(self, folder, certificates, address, credential=(), resolver=resolve, observer=None, **network):
        table = {
            "network": {"resolve": {f"{API}:443": address}, **network},
            "credentials": {"API_KEY": {"hosts": [API], **dict(credential)}},
        }
        secret, trust = Secret("API_KEY", KEY, None, None), Trust(certificates.ca)
        self.placeholder, self.folder, self.ca = secret.placeholder, folder, folder / "task-ca.pem"
        self.ca.write_text(trust.authority.certificate)
        policy = msgspec.convert(table, Policy)
        settings = ProxySettings(policy, {"API_KEY": secret}, trust, Upstreams(policy.network, {}), None, ())
        self.context = ProxyContext(settings, observer or NullObserver(), resolver)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        self.port = self._listener.getsockname()[1]
        self._loop, self._stop = uvloop.new_event_loop(), asyncio.Event()
        self.thread = threading.Thread(target=self._loop.run_until_complete, args=(self._serve(),), daemon=True)
        self.thread.start()

    async def _serve(self):
        jobs = BoundedTaskGroup(self.context.turns)
        proxy = Proxy(self.context, Pushes(self.context, None, str(self.folder)))
        jobs.serve(self._listener, lambda connection: proxy.by_proxy_port(None, connection))
        await self._stop.wait()
        await jobs.close()

    def run(self, *argv):
        """Run a client with the variables that it would have in a task, and return its output."""
        roots = dict.fromkeys(("CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"), str(self.ca))
        env = {"PATH": os.defpath, "https_proxy": f"http://127.0.0.1:{self.port}", "API_KEY": self.placeholder, **roots}
        done = subprocess.run(argv, env=env, cwd=self.folder, capture_output=True, timeout=60)
        return (done.stdout + done.stderr).decode(errors="replace")

    def call(self, function):
        """Call a function in the proxy's event loop."""

        async def call():
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def sh(self, script):
        return self.run("sh", "-c", script)

    def close(self):
        self._loop.call_soon_threadsafe(self._stop.set)
        self.thread.join(30)
        assert not self.thread.is_alive()
        self._loop.close()


class Http2Server:
    """Node's server, which refuses any other version. `handler` is JavaScript: (request, response) => ..."""

    def __init__(self, certificates, handler):
        source = f"""
            const fs = require('fs'), options = {{key: fs.readFileSync('key.pem'), cert: fs.readFileSync('cert.pem')}};
            const server = require('http2').createSecureServer(options, {handler});
            server.listen(0, '127.0.0.1', () => console.log(server.address().port));
        """
        self._node = subprocess.Popen([need("node"), "-e", source], cwd=certificates.ca.parent, stdout=subprocess.PIPE)
        self.address = f"127.0.0.1:{int(self._node.stdout.readline())}"

    def close(self):
        self._node.kill()
        self._node.communicate()
