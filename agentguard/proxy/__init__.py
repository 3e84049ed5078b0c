"""A sandbox's only way to the network.

A connection is *tunnelled*, byte for byte, unless its host has a credential. Then it is *opened*: the
proxy ends the TLS itself, swaps the *placeholder* for the secret in each request, and takes the secret
out of each reply.
"""
