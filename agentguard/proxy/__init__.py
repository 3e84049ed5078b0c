"""A sandbox's only way to the network.

A connection comes in by a *door*: the proxy's own port, or an address that the stub resolver has made up.
The *keeper* decides on it, asking a person if policy says so. It is then *tunnelled*, byte for byte, unless
its host has a credential or a rule. Then it is *opened*: the proxy ends the TLS itself, has each request
decided on, swaps the *placeholder* for the secret, and takes the secret out of each reply.
"""
