"""The file through which a runner's records reach the audit log."""

import itertools
import json

from agentguard.audit.spool import SpoolReader, SpoolWriter


def test_each_record_is_taken_once_and_one_that_was_not_taken_comes_again(tmp_path):
    writer = SpoolWriter(path := str(tmp_path / "spool"))
    for number in range(5):
        writer.append("command", {"n": number})
    reader = SpoolReader(path, skipped=1)
    assert [record.fields["n"] for record in itertools.islice(reader.records(), 2)] == [1, 2]
    assert [record.fields["n"] for record in reader.records()] == [2, 3, 4]
    assert list(reader.records()) == []


def test_a_runner_cannot_write_the_daemons_events_or_a_records_own_keys(tmp_path):
    lines = [["", "merge", {}], ["", "command", {"seq": 1}], ["", "command"], "text", ["", "command", {"n": 1}]]
    (tmp_path / "spool").write_text("".join(json.dumps(line) + "\n" for line in lines) + '["", "command", {}]')
    assert [record.fields for record in SpoolReader(str(tmp_path / "spool"), 0).records()] == [{"n": 1}]
