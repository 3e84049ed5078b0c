"""Convert JSON values to D-Bus variants."""

from dbus_fast import Message

from agentguard.daemon.api.dbus import variants


def test_any_json_value_has_a_form_on_the_bus():
    fields = {"count": 2**40, "mixed": [0.5, True], "deep": {"list": [{"a": "\0"}], "none": None}, "empty": []}
    message = Message.new_signal("/a", "a.b", "C", "a{sv}", [variants.table(fields)])
    assert message.signature_tree.verify(message.body)
    assert variants.plain(message.body) == [fields | {"deep": {"list": [{"a": r"\x00"}]}}]
