"""A git server: the real `git http-backend` behind one of the suite's servers."""

import base64
import subprocess

from support.user import SYSTEM_PATH


class Forge:
    def __init__(self, user, password=None):
        self.root = user.place / "forge"
        self.password = password
        self._user = user

    def add(self, name):
        path = self.root / name
        self._user.git("clone", "-q", "--bare", self._user.repo, path)
        self._user.git("config", "receive.advertisePushOptions", "true", cwd=path)
        return path

    def refs(self, name):
        lines = self._user.git("for-each-ref", "--format=%(refname) %(objectname)", cwd=self.root / name)
        return dict(line.split() for line in lines.splitlines())

    def __call__(self, exchange):
        body, (path, _, query) = exchange.read(), exchange.path.partition("?")
        given = base64.b64decode(exchange.headers.get("Authorization", "Basic ")[6:]).decode().partition(":")[2]
        if self.password and given != self.password:
            return exchange.reply("", 401, [("WWW-Authenticate", 'Basic realm="forge"')])
        variables = {
            "PATH": SYSTEM_PATH,
            "GIT_PROJECT_ROOT": str(self.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "ada",
            "REQUEST_METHOD": exchange.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": exchange.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": exchange.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": exchange.headers.get("Git-Protocol", ""),
        }
        answer = subprocess.run(["git", "http-backend"], env=variables, input=body, capture_output=True).stdout
        head, _, content = answer.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return exchange.reply(content, int(headers.pop("Status", "200")[:3]), headers.items())
