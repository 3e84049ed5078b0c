"""Process 1 under gVisor, in a microVM and in a container. It sets the sandbox up, and then starts the guest."""
