"""HTTP on connections that the proxy intercepts.

An *exchange* is one request and its response. `messages` defines its events and its two ends, whatever the version,
and `http1` and `http2` implement those ends. Every exchange goes through the one pipeline in `handler`.
"""
