"""The egress proxy: a sandbox's only way to the network.

A connection arrives at a *listener*: the proxy's own port, or an address that the stub resolver has made up. The
*authorizer* decides on it, asking a person if policy says so. It is then *tunnelled*, byte for byte, unless its host
has a credential or a rule. Then it is *intercepted*: the proxy terminates the TLS, authorizes each request, replaces
the *placeholder* with the secret, and redacts the secret from each response.
"""
