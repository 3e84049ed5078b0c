"""The command line. Each command imports only what it needs, since start-up is most of its time."""
