"""The program that git runs in place of ssh in a sandbox, and what it says to the proxy.

It sends ssh's arguments as the headers of a request. After a 200 the connection carries git's own protocol. bash cannot
shut down half of a connection, so it marks the end of git's output with the boundary that the response names.
"""

from agentguard.protocol.loopback import PROXY_PORT

METHOD = b"GIT-SSH"
BOUNDARY_START = b"\xff"  # git never waits for an answer after this byte, so the proxy may hold it back
USE_SSH = 421  # the status that tells it to run the real ssh
FILE_NAME = "git-ssh"

SCRIPT = rf"""# git runs this in place of ssh. agentguard runs the user's ssh outside the sandbox.
exec 3<>/dev/tcp/127.0.0.1/{PROXY_PORT} || exit 255
{{
    printf '{METHOD.decode()} / HTTP/1.1\r\nHost: localhost\r\nGit-Protocol: %s\r\n' "$GIT_PROTOCOL"
    printf 'Argument: %s\r\n' "$@"
    printf '\r\n'
}} >&3
read -r _ status _ <&3
while IFS=$' \r' read -r name value <&3 && [ -n "$name" ]; do
    [ "$name" = Boundary: ] && boundary=${{value%$'\r'}}
done
case $status in
    200) ;;
    {USE_SSH}) exec ssh "$@" 3<&- ;;
    *) cat <&3 >&2; exit 255 ;;
esac
{{ cat; printf '\377%s' "$boundary"; }} <&0 >&3 2>/dev/null &
exec cat <&3
"""
