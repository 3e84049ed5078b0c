"""Sets up the self-test's files, sockets and servers, in one temporary directory and on loopback."""

import contextlib
import json
import os
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from agentguard import paths
from agentguard.proxy.tls.ca import CertificateAuthority
from agentguard.util.search_path import SearchPath

API, UNLISTED = "api.self-test.invalid", "unlisted.self-test.invalid"


class _Echo(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        assert isinstance(self.server, _Server)
        self.server.keys.append(given := self.headers.get("Authorization", ""))
        self.send_response(200)
        self.send_header("Content-Length", str(len(given)))
        self.end_headers()
        self.wfile.write(given.encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    def __init__(self, tls: ssl.SSLContext | None) -> None:
        super().__init__(("127.0.0.1", 0), _Echo)
        self.keys: list[str] = []
        self.port = self.socket.getsockname()[1]
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Canaries:
    """The self-test's repository, config and environment, and the canaries that its tasks try to reach."""

    def __init__(self, place: Path, settings: list[str], stack: contextlib.ExitStack) -> None:
        """Create the canaries in `place`. `settings` are lines for the top of the tasks' config."""
        self.place, self.repo = place, place / "repository"
        self.key, self.marker = os.urandom(16).hex(), os.urandom(8).hex()
        self.config = place / "config/agentguard/config.toml"
        for folder in (self.repo, self.config.parent, place / "shown"):
            folder.mkdir(parents=True)
        (place / "private").write_text("private\n")
        # Podman's storage and connections are named there.
        (place / "config/containers").symlink_to(Path(paths.config_dir(os.environ)).with_name("containers"))
        variables = SearchPath.of_process().environment()
        self.env = {name: value for name, value in variables.items() if not _would_interfere(name)}
        self.env |= {"XDG_CONFIG_HOME": str(place / "config"), "SELF_TEST_KEY": self.key, "SELF_TEST_CANARY": "1"}
        self.env |= {f"GIT_{who}_{what}": "self-test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
        self.env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}

        authority = CertificateAuthority()
        (place / "ca.pem").write_text(authority.certificate)
        self.api, self.direct = _Server(authority.server_context(API)), _Server(authority.server_context("localhost"))
        self.plain = _Server(None)
        self.socket, self.abstract = str(place / "shown/socket"), f"\0agentguard-{self.marker}"
        for address in (self.socket, self.abstract):
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(address)
            listener.listen()
        self.stash = self._make_repository()
        self._write_config(settings)

    def git(self, *words: str) -> str:
        """Run git in the test repository, and return its output, which is empty if it fails."""
        return subprocess.run(
            ["git", *words], cwd=self.repo, env=self.env, capture_output=True, text=True
        ).stdout.strip()

    def _make_repository(self) -> str:
        (readme := self.repo / "README").write_text("committed\n")
        for words in (("init", "--object-format=sha1"), ("add", "README"), ("commit", "-m", "first")):
            self.git(*words)
        readme.write_text("stashed\n")
        self.git("stash")
        return self.git("rev-parse", "stash")

    def _write_config(self, settings: list[str]) -> None:
        # The config asks for agentguard's own directories too, which no setting may expose.
        read = [str(self.place / "shown"), str(self.place / "config"), paths.data_dir(os.environ)]
        lines = [
            *settings,
            f"filesystem.read = {json.dumps(read, ensure_ascii=False)}",
            "approvals.notify = false",
            f'credentials.SELF_TEST_KEY = {{ hosts = ["{API}"], source = "env:SELF_TEST_KEY" }}',
            "[network]",
            'unknown = "deny"',
            "presets = []",
            f"extra_ca = [{json.dumps(str(self.place / 'ca.pem'), ensure_ascii=False)}]",
            f'resolve."{API}:443" = "127.0.0.1:{self.api.port}"',
            f'resolve."{UNLISTED}:80" = "127.0.0.1:{self.plain.port}"',
        ]
        self.config.write_text("\n".join(lines), encoding="utf-8")


def _would_interfere(variable: str) -> bool:
    return variable.startswith("GIT_") or variable.lower().endswith("_proxy")
