"""Generates a sandbox's files in /etc, since the host's would reveal too much or mislead."""

import functools
import grp
import os
import pwd

from agentguard.protocol.loopback import RESOLVER
from agentguard.sandbox.mounts import image_root
from agentguard.sandbox.spec import HOSTNAME, ImageRoot, inside_id

_NOBODY = 65534


@functools.cache
def user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name if os.getuid() else "agent"
    except KeyError:
        return "agent"


@functools.cache
def _group_name() -> str:
    try:
        return grp.getgrgid(os.getgid()).gr_name if os.getgid() else "agent"
    except KeyError:
        return "agent"


def shell(image: ImageRoot | None = None) -> str:
    has_bash = image_root.has_file(image.root, "/bin/bash") if image else os.path.exists("/bin/bash")
    return "/bin/bash" if has_bash else "/bin/sh"


def files(home: str, image: ImageRoot | None = None) -> dict[str, str]:
    uid, gid = inside_id(os.getuid()), inside_id(os.getgid())
    return {
        "/etc/passwd": (
            f"{user_name()}:x:{uid}:{gid}::{home}:{shell(image)}\n"
            "root:x:0:0::/nonexistent:/bin/false\n"
            f"nobody:x:{_NOBODY}:{_NOBODY}::/nonexistent:/bin/false\n"
        ),
        "/etc/group": f"{_group_name()}:x:{gid}:\nroot:x:0:\nnogroup:x:{_NOBODY}:\n",
        "/etc/hostname": f"{HOSTNAME}\n",
        "/etc/hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost\n",
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        "/etc/resolv.conf": f"nameserver {RESOLVER[0]}\n",
        "/etc/machine-id": f"{os.urandom(16).hex()}\n",
        # Agents run `bash -lc`. Debian's profile would reset PATH and lose the user's tools.
        "/etc/profile": "# A login shell keeps the environment that it was given.\n",
    }
