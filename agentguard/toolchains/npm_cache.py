"""Finds the entries of npm's cache that are not plain downloads from a registry."""

import base64
import glob
import json
import re
from collections.abc import Iterator

from agentguard.toolchains.cache import Answer, cached
from agentguard.toolchains.host_env import HostEnv
from agentguard.toolchains.project import text_of

_INDEX, _CONTENT = "index-v5", "content-v2"
_DOWNLOAD = re.compile(r'"key":"make-fetch-happen:request-cache:')
_CREDENTIAL = re.compile(r'://[^/"]*@|"(authorization|cookie)":', re.IGNORECASE)


def _content(line: str) -> Iterator[str]:
    try:
        for algorithm, _, digest in (
            one.partition("-") for one in json.loads(line.partition("\t")[2])["integrity"].split()
        ):
            name = base64.b64decode(digest).hex()
            yield from [f"{_CONTENT}/{algorithm}/{name[:2]}/{name[2:4]}/{name[4:]}"] * algorithm.isalnum()
    except (ValueError, LookupError, TypeError, AttributeError):
        return  # a removed entry, or half a line


def private_entries(outside: HostEnv, cache: str) -> list[str]:
    """List what `npm pack` and installs from directories and git have stored, and entries with a credential.

    That takes reading the whole index, so it is done again only when npm has stored something, by way of `tmp`.
    """

    def ask() -> Answer:
        hidden, downloaded = set[str](), set[str]()
        for bucket in glob.iglob(f"{_INDEX}/*/*/*", root_dir=cache):
            for line in filter(None, text_of(f"{cache}/{bucket}").split("\n")):
                if _CREDENTIAL.search(line):
                    hidden.add(bucket)
                elif not _DOWNLOAD.search(line):
                    hidden.update((bucket, *_content(line)))
                elif ".tgz" in line:
                    downloaded.update(_content(line))
        return dict.fromkeys(sorted(hidden - downloaded), "")

    return list(cached(outside, "npm-cache", [cache, f"{cache}/tmp", f"{cache}/{_INDEX}"], {}, ask))
