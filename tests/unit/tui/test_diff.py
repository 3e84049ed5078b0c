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
