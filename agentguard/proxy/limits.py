"""Every bound on what one task can make the proxy hold or wait for."""

CONNECTIONS = 512  # at once, published ones too
HEADER_BYTES = 64 * 1024  # twice what most servers take
PATH_BYTES = 8 * 1024  # nginx's and Apache's limit on a request line
HELLO_BYTES = 64 * 1024  # a post-quantum ClientHello has about 2 KiB
READ_BYTES = 96 * 1024
REPLAY_BYTES = 1024 * 1024  # of a request's body, kept to send again after a 401, or read for a rule
PUSH_BYTES = 2 * 1024**3  # GitHub's limit
PUSH_REFS = 1000
PUSHES = 4  # at once
NAMES = 16384  # that the stub resolver remembers
LISTENERS = 256
LOOKUPS = 4  # of real names at once: each takes a thread, which other tasks need too
QUERIES = 64  # to the stub resolver at once
READS_A_TURN = 8  # then other tasks' connections have theirs

HANDSHAKE_SECONDS = 30  # for a client's first request, and for its TLS handshake
IDLE_SECONDS = 600  # between requests; an answer or a tunnel may be silent for any time
CONNECT_SECONDS = 10  # for each address of a server, and for its TLS handshake
FETCH_SECONDS = 300  # for a request of the proxy's own
