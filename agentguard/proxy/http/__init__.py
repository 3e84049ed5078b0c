"""HTTP/1.1 on connections that the proxy intercepts."""
