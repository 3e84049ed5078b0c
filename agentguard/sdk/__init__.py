"""The Python SDK. Its public names are exported by `agentguard`."""
