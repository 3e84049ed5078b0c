"""Desktop notifications and their buttons. The desktop is a small pydbus program on a real bus."""

from agentguard.daemon.api.dbus.notifications import MAX_SHOWN

from support import approvals
from support.approvals import ASKING, GET, HELLO
from support.bus import own_bus
from support.servers import OTHER
from support.shell import Shell
from support.user import wait_for

bus, server = own_bus, approvals.server


def test_each_button_answers_and_the_notification_goes(user, bus, server):
    desktop, shell = bus.desktop(), Shell(user)

    def ask(label, line=GET):
        shell.begin(line)
        (shown,) = desktop.shown()
        assert (shown["summary"], list(shown["buttons"])) == (
            "t asks to connect to a host",
            ["Allow", "Deny", "Allow for this task"],
        )
        assert shown["body"].split("\n")[0] == user.asked()["subject"]
        desktop.press(shown, label)
        desktop.shown(0)
        return shell.result()

    assert ask("Deny", f"curl -fsS http://{OTHER}/")[0] == 22
    assert ask("Allow") == ask("Allow for this task") == shell.run(GET) == (0, HELLO)
    assert (server.connections, len(desktop.do("notifications"))) == (3, 3)
    shell.end()


def test_only_the_servers_own_signal_for_a_button_that_was_shown_answers(user, bus, server):
    desktop, other, shell = bus.desktop(), bus.client(), Shell(user)
    shell.begin(GET)
    (shown,) = desktop.shown()
    number, key, daemon = shown["number"], shown["buttons"]["Allow"], other.do("owner")
    other.do("invoke", number, key)
    other.do("invoke", number, key, daemon)
    desktop.do("invoke", number + 1, key)
    for unoffered in ("default", key.replace("once", "always")):
        desktop.do("invoke", number, unoffered)
    # The daemon has seen those by the time that it answers this.
    assert ([one["waiting"] for one in other.ListApprovals()], server.connections) == ([True], 0)
    desktop.do("invoke", number, key, daemon)
    assert shell.result() == (0, HELLO)
    shell.end()


def test_a_server_that_comes_late_or_again_shows_what_is_open_and_none_is_left_behind(user, bus, server):
    bus.client()
    shell = Shell(user)
    shell.begin(GET)
    asked = user.asked()
    first = bus.desktop()
    first.shown()
    first.close()
    second = bus.desktop(capabilities=["body"])
    (shown,) = second.shown()
    assert (shown["buttons"], f"agentguard approve {asked['id']}" in shown["body"]) == ({}, True)
    second.do("invoke", shown["number"], f"{asked['id']}-once")  # a button that it was not given
    assert second.ListApprovals() == [asked]
    user.ag("approve", asked["id"])
    second.shown(0)
    shell.result()
    shell.run("mkdir .husky; echo a > .husky/a; echo b > .envrc")
    shell.end()
    (shown,) = second.shown()
    assert (shown["summary"], len(user.approvals())) == ("t has changes that are held", 2)
    user.ag("daemon", "stop")
    second.shown(0)


def test_a_task_has_only_a_few_at_a_time_and_none_if_its_policy_says_so(user, bus, server):
    user.defaults(f"{ASKING}\napprovals.notify = false")
    desktop, quiet = bus.desktop(), Shell(user, name="quiet")
    quiet.begin(GET)
    user.asked()
    user.defaults(ASKING)
    flood = Shell(user, name="flood")
    flood.run("for n in $(seq 8); do curl -s https://h$n.test/ >/dev/null 2>&1 & done")
    wait_for(lambda: len(user.approvals()) == 9)
    desktop.press(desktop.shown(MAX_SHOWN)[0], "Deny")
    wait_for(lambda: len(desktop.do("notifications")) == MAX_SHOWN + 1)
    assert {one["summary"].split()[0] for one in desktop.shown(MAX_SHOWN)} == {"flood"}
    user.ag("daemon", "stop")
    quiet.end(), flood.end()
