"""A task while it runs. Its `Session` owns the sandbox, the proxy and the `Monitor`."""
