"""Describes agentguard's public interface as JSON, and compares a description with a release's."""

import asyncio
import dataclasses
import inspect
import re
import types
import typing

import msgspec
from dbus_fast import Message, MessageType, introspection
from dbus_fast.aio import MessageBus
from mcp import Client, StdioServerParameters

import agentguard
from agentguard.policy.schema import Policy

from support.bus import NAME

_OBJECT = "/org/agentguard/Daemon1"


def differences(released, now, path=""):
    """List what `now` has lost or changed. An object may gain keys, and an array members."""
    if isinstance(released, dict) and isinstance(now, dict):
        found = [f"{path}/{key} is gone" for key in released if key not in now]
        kept = (key for key in released if key in now)
        return found + [line for key in kept for line in differences(released[key], now[key], f"{path}/{key}")]
    if isinstance(released, list) and isinstance(now, list):
        return [f"{path} has lost {one!r}" for one in released if one not in now]
    same = released == now and isinstance(released, bool) == isinstance(now, bool)
    return [] if same else [f"{path} was {released!r} and is {now!r}"]


def commands(user):
    """Read each command's flags, and the words that its arguments may be, from `--help`."""
    listing = user.ag("--help").stdout
    names = re.findall(r"(?m)^  (\S+)", re.search(r"(?s)\ncommands:\n(.*?)\n\n", listing)[1])
    return {"agentguard": _arguments(listing)} | {name: _arguments(user.ag(name, "--help").stdout) for name in names}


def _arguments(text):
    found = {}
    for entry in re.findall(r"(?m)^  ([-{]\S+(?: \S+)*)", text):
        choices = re.search(r"{(.*?)}", entry)
        words = choices[1].split(",") if choices else []
        if entry.startswith("{"):
            found["words"] = words
        flags = re.findall(r"(?:^|, )(-[\w-]+)", entry)
        takes_value = " " in entry.split(", ")[-1]
        found |= {flag: {"takes_value": takes_value} | ({"words": words} if words else {}) for flag in flags}
    return found


def _types(annotation):
    """Name the members of a union without their modules, which are not public."""
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return [name for one in args for name in _types(one)]
    if origin is typing.Annotated:
        return _types(args[0])
    if origin is typing.Literal:
        return list(map(repr, args))
    if origin in (list, tuple, dict):
        return [f"{origin.__name__} of {name}" for name in _types(args[origin is dict])]
    return [getattr(origin or annotation, "__name__", str(annotation))]


def config_keys(section=Policy, prefix=""):
    """Give each key's types and default. `*` stands for any name in a table."""
    found = {}
    for field in msgspec.structs.fields(section):
        key, args = prefix + field.encode_name, typing.get_args(field.type)
        tables = [one for one in (field.type, *args) if isinstance(one, msgspec.StructMeta)]
        if tables:
            found |= config_keys(tables[0], f"{key}.*." if typing.get_origin(field.type) is dict else f"{key}.")
            continue
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        text = "required" if field.required else msgspec.json.encode(default).decode()
        found[key] = {"types": _types(field.type), "default": text}
    return found


def _signature(function):
    if isinstance(function, property):
        return {"property": _types(typing.get_type_hints(function.fget)["return"])}
    hints, parameters, required = typing.get_type_hints(function), {}, []
    for position, one in enumerate(list(inspect.signature(function).parameters.values())[1:]):
        if one.kind is one.VAR_KEYWORD:
            options = typing.get_type_hints(typing.get_args(hints[one.name])[0])
            parameters |= {name: {"types": _types(hint)} for name, hint in options.items()}
        elif one.kind is not one.VAR_POSITIONAL:
            parameters[one.name] = described = {"types": _types(hints[one.name])}
            if one.kind is not one.KEYWORD_ONLY:
                described["position"] = position
            if one.default is one.empty:
                required.append(one.name)
            else:
                described["default"] = repr(one.default)
    returns = " | ".join(_types(hints["return"]))
    is_async = inspect.iscoroutinefunction(function)
    return {"async": is_async, "required": " ".join(required), "parameters": parameters, "returns": returns}


def sdk():
    """Give the fields and the signatures of all that the package exports."""
    found = {}
    for name in agentguard.__all__:
        one = getattr(agentguard, name)
        if dataclasses.is_dataclass(one):
            found[name] = {field: _types(hint) for field, hint in typing.get_type_hints(one).items()}
        elif issubclass(one, Exception):
            found[name] = {"attributes": sorted(vars(one("message")))}
        else:
            members = inspect.getmembers(one, lambda member: inspect.isfunction(member) or isinstance(member, property))
            found[name] = {key: _signature(member) for key, member in members if not re.match(r"_[^_]", key)}
    return found


def mcp_tools(user):
    def properties(schema):
        listed = (schema or {}).get("properties", {})
        return {
            name: {key: one[key] for key in ("type", "default", "enum") if key in one} for name, one in listed.items()
        }

    async def ask():
        server = StdioServerParameters(command=user.program, args=["mcp"], env=user.env, cwd=user.repo)
        async with Client(server) as client:
            return (await client.list_tools()).tools

    return {
        tool.name: {
            "required": " ".join(tool.input_schema.get("required", [])),
            "input": properties(tool.input_schema),
            "output": properties(tool.output_schema),
        }
        for tool in asyncio.run(ask())
    }


def dbus_call(user, member, signature="", *body, interface=NAME):
    """Call the daemon on the user's bus, and give the reply."""

    async def call():
        bus = await MessageBus(user.env["DBUS_SESSION_BUS_ADDRESS"]).connect()
        try:
            return await bus.call(Message(NAME, _OBJECT, interface, member, signature=signature, body=list(body)))
        finally:
            bus.disconnect()
            await bus.wait_for_disconnect()

    return asyncio.run(call())


def dbus_members(user):
    """Give the signatures by which the running daemon introspects, or None while it is not on the bus."""
    reply = dbus_call(user, "Introspect", interface="org.freedesktop.DBus.Introspectable")
    if reply.message_type is MessageType.ERROR:
        return None
    (ours,) = (one for one in introspection.Node.parse(reply.body[0]).interfaces if one.name == NAME)
    return {
        "methods": {one.name: f"({one.in_signature}) -> ({one.out_signature})" for one in ours.methods},
        "signals": {one.name: f"({one.signature})" for one in ours.signals},
    }
