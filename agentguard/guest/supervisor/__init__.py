"""Process 1 under gVisor and in a microVM. It sets the sandbox up, and then starts the guest."""
