"""Every bound on what one task can make the proxy hold or wait for."""

from agentguard.util import timeouts

CONNECTIONS = 512  # at once, published ones too
HEADER_BYTES = 64 * 1024  # twice what most servers take
PATH_BYTES = 8 * 1024  # nginx's and Apache's limit on a request line
HELLO_BYTES = 64 * 1024  # a post-quantum ClientHello has about 2 KiB
READ_BYTES = 96 * 1024
REPLAY_BYTES = 1024 * 1024  # of a request's body, kept to send again after a 401, or read for a rule
SIGNED_BYTES = 32 * 1024 * 1024  # of a body that is held to be signed; more than Bedrock takes
LARGE_SIGNED_BODIES = 8  # at once, of those over REPLAY_BYTES; more wait
PUSH_BYTES = 2 * 1024**3  # GitHub's limit
PUSH_REFS = 1000
PUSH_COMMAND_BYTES = 2 * 1024 * 1024  # of a push's list of refs, and of its options
PUSHES = 4  # at once
SSH_SESSIONS = 8  # at once, below sshd's MaxStartups; the check of each push may need one more
NAMES = 16384  # that the stub resolver remembers
LISTENERS = 256
LOOKUPS = 4  # of real names at once: each takes a thread, which other tasks need too
QUERIES = 64  # to the stub resolver at once
READS_A_TURN = 8  # then other tasks' connections have theirs
WOKEN_READS_A_TURN = 2  # besides those, so that a lone request does not wait for a turn
DECODED_BYTES = 1024**3  # of a compressed answer, which is decoded piece by piece
DECODED_MESSAGE_BYTES = 4 * 1024 * 1024  # of a compressed gRPC message, which is held whole; gRPC's own default
MODEL_REQUEST_BYTES = 64 * 1024 * 1024  # read before it is sent; the providers take 20 to 50 MB
LARGE_MODEL_REQUESTS = 16  # at once, of those over REPLAY_BYTES, which wait in files
MODEL_EVENT_BYTES = 16 * 1024 * 1024  # of an event of a model's stream, or a whole answer, that is read for its usage
ISSUED_VALUES = 4096  # cookies and tokens that hosts have issued; the oldest are forgotten
ISSUING_BYTES = 1024 * 1024  # of an answer that is read for tokens
ADDRESSES = 16  # of each family, that are tried for one name

HTTP2_STREAMS = 100  # at once on a connection: the fewest that RFC 9113 recommends
HTTP2_STREAMS_A_TASK = 256  # at once on all its connections; more get REFUSED_STREAM
HTTP2_REQUEST_WINDOW = 256 * 1024  # of a stream: the most of a request's body that waits here
HTTP2_RESPONSE_WINDOW = 1024 * 1024  # larger, since the server is far away
HTTP2_FRAME_BYTES = 256 * 1024
HTTP2_WRITE_BYTES = 256 * 1024  # no stream adds data while this much waits for the socket
HTTP2_UNSENT_BYTES = 1024 * 1024  # beyond this, the peer asks for acknowledgements and does not read them
HTTP2_RESETS = 1000  # in a burst, of streams that are reset or refused; this and the rate are nghttp2's
HTTP2_RESETS_A_SECOND = 33
HTTP2_INTERIM_RESPONSES = 16  # that wait on one stream

HANDSHAKE_SECONDS = timeouts.scaled(30)  # for a client's first request, and for its TLS handshake
IDLE_SECONDS = 600  # between requests; an answer or a tunnel may be silent for any time
CONNECT_SECONDS = timeouts.scaled(10)  # for each address of a server, and for its TLS handshake
CONNECTION_ATTEMPT_DELAY = 0.25  # seconds until the next address is tried too, as RFC 8305 recommends
SSH_LOGIN_SECONDS = timeouts.scaled(120)  # sshd's LoginGraceTime; the user may have to touch a key
DRAIN_SECONDS = 900  # under a budget, for the rest of a model's answer whose client has left
FETCH_SECONDS = timeouts.scaled(300)  # for a request of the proxy's own
