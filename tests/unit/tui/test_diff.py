"""Parse and draw a patch."""

from agentguard_tui import diff


def test_a_patch_is_read_as_git_wrote_it_and_drawn_whole(user):
    user.commit({"old name": "a\nb\nc\n", "tool": "x\n"})
    wanted = {"new name": "renamed", "README": "deleted", "tool": "changed", 'é "b/q"': "created", "a b/c": "created"}
    lines = ["++ b/forged", "diff --git a/forged b/forged", "x" * 300 + "漢字" * 40 + "END"]
    user.sh("mv 'old name' 'new name'; rm README; chmod +x tool")
    user.commit({'é "b/q"': "\n".join(lines), "a b/c": "1\n"})
    files = diff.parse(user.git("show", "--format=", "--find-renames") + "\n")
    assert {file.path: file.kind for file in files} == wanted
    assert [row.text for row in files[-1].rows if row.sign == "+"] == lines
    drawn = diff.RenderedDiff(files, {}, 60, dark=True)
    assert max(line.cell_len for line in drawn) == 60
    assert lines[2] in "".join(line.plain[4:].rstrip() for line in drawn)
    assert any("new mode 100755" in line.plain for line in drawn)


def test_a_patch_may_be_cut_at_any_byte_of_a_quoted_name():
    patch = 'diff --git a/a "b/\\303\\251\\\\\\"x"\nrename from a\nrename to "\\303\\251\\\\\\"x"\n'
    assert [file.path for file in diff.parse(patch)] == ['é\\"x']
    assert all(len(diff.parse(patch[:end])) == 1 for end in range(1, len(patch)))
