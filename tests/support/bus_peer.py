"""A pydbus program for the system's Python: a client of the daemon's, or a desktop's notification server.

It reads a JSON array a line, a function's name and its arguments, and prints the result.
"""

import json
import sys

from gi.repository import GLib
from pydbus import SessionBus

NAME, SERVER = "org.agentguard.Daemon1", "org.freedesktop.Notifications"
bus, signals, notifications, owned = SessionBus(), [], [], []


def variant(value):
    if isinstance(value, dict):
        return GLib.Variant("a{sv}", {key: variant(item) for key, item in value.items()})
    return GLib.Variant({str: "s", bool: "b", int: "i", float: "d", list: "as"}[type(value)], value)


def call(method, *args):
    args = [{key: variant(item) for key, item in one.items()} if isinstance(one, dict) else one for one in args]
    return getattr(bus.get(NAME), method)(*args, timeout=120)


def owner():
    return bus.dbus.NameHasOwner(NAME) and bus.dbus.GetNameOwner(NAME)


class Desktop:
    """<node><interface name="org.freedesktop.Notifications">
    <method name="GetCapabilities"><arg type="as" direction="out"/></method>
    <method name="Notify">
      <arg type="s"/><arg type="u"/><arg type="s"/><arg type="s"/><arg type="s"/><arg type="as"/>
      <arg type="a{sv}"/><arg type="i"/><arg type="u" direction="out"/>
    </method>
    <method name="CloseNotification"><arg type="u"/></method>
    </interface></node>"""

    def __init__(self, capabilities):
        self.capabilities = capabilities

    def GetCapabilities(self):
        return self.capabilities

    def Notify(self, app, replaces, icon, summary, body, actions, hints, timeout):
        buttons = dict(zip(actions[1::2], actions[::2], strict=True))
        number = len(notifications) + 1
        notifications.append({"number": number, "summary": summary, "body": body, "buttons": buttons, "open": True})
        return number

    def CloseNotification(self, number):
        notifications[number - 1]["open"] = False


def invoke(number, key, to=None):
    path = "/org/freedesktop/Notifications"
    bus.con.emit_signal(to, path, SERVER, "ActionInvoked", GLib.Variant("(us)", (number, key)))
    bus.dbus.GetId()  # by its answer, the bus has passed the signal on


FUNCTIONS = {
    "call": call,
    "owner": owner,
    "signals": lambda: signals,
    "serve": lambda capabilities: owned.append(bus.publish(SERVER, Desktop(capabilities))),
    "notifications": lambda: notifications,
    "invoke": invoke,
}


def on_line(*_):
    name, *args = json.loads(sys.stdin.readline() or sys.exit())
    try:
        answer = {"value": FUNCTIONS[name](*args)}
    except Exception as error:
        answer = {"error": str(error)}
    print(json.dumps(answer), flush=True)
    return True


bus.subscribe(iface=NAME, signal_fired=lambda sender, path, interface, name, args: signals.append([name, *args]))
GLib.io_add_watch(0, GLib.IO_IN | GLib.IO_HUP, on_line)
GLib.MainLoop().run()
