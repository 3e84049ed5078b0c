"""Parses and validates a request's head, refusing whatever a server might read differently."""

import re
from typing import NamedTuple

from agentguard.policy.hosts import Target, parse_target
from agentguard.policy.requests import RequestFacts
from agentguard.proxy import limits
from agentguard.proxy.http.messages import Headers, Request, RequestRejectedError, has_body, header

_OURS = frozenset({b"proxy-connection", b"proxy-authorization"})
_OTHER_METHOD = frozenset({b"x-http-method-override", b"x-http-method", b"x-method-override"})
# Some servers route by these, and not by the host and the path that were judged.
_OTHER_PLACE = frozenset({b"x-forwarded-host", b"x-host", b"x-original-url", b"x-rewrite-url", b"forwarded"})
_ABSOLUTE = re.compile(rb"(?i:(https?))://([^/?#]*)(.*)")


class RequestHead(NamedTuple):
    """A validated request line and its headers."""

    request: RequestFacts
    method: bytes
    path: bytes  # with its query, as it came
    headers: Headers

    @property
    def has_body(self) -> bool:
        return has_body(self.headers)

    def unambiguous(self) -> "RequestHead":
        """Drop the headers by which this request, or later ones, could bypass a host's rules."""
        dropped = set(_OTHER_PLACE)
        if header(self.headers, b"upgrade") != b"websocket":
            dropped |= {b"upgrade", b"http2-settings"}
        return self._replace(headers=[one for one in self.headers if one[0].lower().replace(b"_", b"-") not in dropped])


def target_of(authority: bytes, default_port: int | None) -> Target:
    try:
        return parse_target(authority.decode("latin-1"), default_port)
    except ValueError:
        raise RequestRejectedError(400, "the request does not name a valid host and port.") from None


def _head(event: Request, target: Target, path: bytes, headers: Headers, *, tls: bool) -> RequestHead:
    place, _, query = path.decode("latin-1").partition("?")
    if len(place) > limits.PATH_BYTES:
        raise RequestRejectedError(414, f"the request's path is over the limit of {limits.PATH_BYTES} bytes.")
    if b"#" in path:
        raise RequestRejectedError(400, "the request's path has a # in it.")
    others = [value.decode("latin-1") for name, value in headers if name.lower().replace(b"_", b"-") in _OTHER_METHOD]
    others += re.findall(r"(?:^|[&;])_method=([^&;]*)", query)
    if len(others) > 1:
        raise RequestRejectedError(400, "the request names several methods.")
    request = RequestFacts(target, tls, (event.method.decode(), *others), place, query)
    return RequestHead(request, event.method, path, [one for one in headers if one[0].lower() not in _OURS])


def for_proxy(event: Request) -> RequestHead:
    """Validate an absolute-form request, whose URL alone says where it goes."""
    if not (url := _ABSOLUTE.fullmatch(event.path)):
        raise RequestRejectedError(400, "this is a proxy: send CONNECT, or a request for a whole URL.")
    tls = url[1].lower() == b"https"
    headers = [(b"Host", url[2]), *(one for one in event.headers if one[0].lower() != b"host")]
    path = url[3] if url[3].startswith(b"/") else b"/" + url[3]
    return _head(event, target_of(url[2], 443 if tls else 80), path, headers, tls=tls)


def for_server(event: Request, target: Target, *, tls: bool) -> RequestHead:
    """Validate an origin-form request. Its `Host` must be the target, since sites may share an address."""
    headers = list(event.headers)
    if not (named := header(headers, b"host")):
        headers.insert(0, (b"Host", named := str(target).encode()))
    if target_of(named, target.port) != target or not event.path.startswith(b"/") or event.method == b"CONNECT":
        raise RequestRejectedError(421, f"this connection is to {target}, and carries requests for that host alone.")
    return _head(event, target, event.path, headers, tls=tls)
