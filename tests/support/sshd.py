"""A real sshd on loopback, which lets the test's user log in with one key and run any command."""

import socket
import subprocess
import threading

from support import isolation
from support.user import need, write

ALIAS = "forge"


class Sshd:
    """Starts sshd for each connection, as inetd would. The user's ssh config knows it as ALIAS and by `names`."""

    def __init__(self, user, *names):
        self.folder = folder = user.place / "sshd"
        self.key, self.config = user.home / ".ssh/id_forge", user.home / ".ssh/config"
        self.commands = write(folder / "commands", "")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.key.parent.mkdir(exist_ok=True)
        for key in (self.key, folder / "host"):
            user.call("ssh-keygen", "-qt", "ed25519", "-N", "", "-f", key)
        self.known_hosts = write(folder / "known", f"{ALIAS} {(folder / 'host.pub').read_text()}")
        login = f'echo "$GIT_PROTOCOL $SSH_AUTH_SOCK$SSH_ORIGINAL_COMMAND" >> {self.commands}; cd {folder}'
        write(folder / "login", f'{login}; exec sh -c "$SSH_ORIGINAL_COMMAND"')
        settings = f"""
            HostKey {folder}/host
            AuthorizedKeysFile {self.key}.pub
            ForceCommand sh {folder}/login
            StrictModes no
            AcceptEnv GIT_PROTOCOL
        """
        self._command = [
            need("sshd", "/usr/sbin:/usr/bin"),
            "-if",
            write(folder / "config", settings),
            "-E",
            folder / "log",
        ]
        write(
            self.config,
            f"""Host {" ".join((ALIAS, *names))}
                HostName 127.0.0.1
                Port {self.port}
                User {isolation.user_name()}
                HostKeyAlias {ALIAS}
                IdentityFile {self.key}
                UserKnownHostsFile {self.known_hosts}
                KexAlgorithms curve25519-sha256
            """,
        )
        # ssh takes its HOME from the password file.
        self.ssh = f"ssh -F {self.config}"
        self._sessions = []
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def _accept(self):
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                return
            with connection:
                self._sessions.append(subprocess.Popen(self._command, stdin=connection, stdout=connection, env={}))

    @property
    def connections(self):
        return len(self._sessions)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        for session in self._sessions:
            session.kill()
            session.wait()
