"""The addresses and paths on which the host and the guest agree in a task that has a Docker engine."""

# A container has a loopback of its own, so the resolver and the addresses that it makes up cannot be on 127.0.0.0/8.
# They are in the range that RFC 2544 sets aside, all of which is local to the VM.
VM_ADDRESS, VM_NETMASK = "198.19.0.1", "255.254.0.0"
NAME_ADDRESSES = "198.18.0.0/16"
# Netfilter sends a connection for any port of a name here. Ports 80 and 443 thus stay free for containers to publish.
REDIRECT_PORT = 61081
CONTAINER_ADDRESSES = "172.16.0.0/12"

SOCKET = "/var/run/docker.sock"
STORE = "/var/lib/docker"
CONFIG_DIR = "/etc/docker"
ENGINE_DIR = "/run/agentguard/docker"
LOG = f"{ENGINE_DIR}/dockerd.log"
STOP_SOCKET = f"{ENGINE_DIR}/stop.sock"
