"""Comments on a diff, and the prompt that they make."""

from agentguard_tui import diff, review

PATCH = (
    "diff --git a/a b/a\n@@ -1,3 +1,3 @@\n one\n-two\n+{long}\n three\ndiff --git a/b b/b\n@@ -0,0 +1 @@\n+\x1b[31mx\n"
)
LONG = "2" * 60


def drawn(*comments, patch=PATCH):
    return diff.RenderedDiff(diff.parse(patch.format(long=LONG)), {}, 50, dark=True, comments=comments)


def at(rendered, *texts):
    lines = [next(index for index, line in enumerate(rendered) if text in line.plain) for text in texts]
    return rendered.comment_on(range(lines[0], lines[-1] + 1))


def test_a_comment_is_on_a_line_a_range_or_a_file_and_never_on_two_files():
    places = [("- two",), ("↪",), ("one", "three"), ("▌ b",), ("@@",)]
    assert [at(drawn(), *texts).where for texts in places] == ["a:2 (removed)", "a:2", "a:1-3", "b", "a"]
    assert at(drawn(), "three", "31mx") is None


def test_a_comment_is_found_again_follows_its_line_and_outlives_it():
    comment = at(drawn(), "+ 222")._replace(text="Too long")
    assert at(drawn(comment), "+ 222") == at(drawn(comment), "Too long") == comment
    assert not at(drawn(comment), "three").text
    moved = drawn(comment, patch=PATCH.replace(" one\n", "+zero\n one\n"))
    lines = [line.plain.strip() for line in moved]
    assert lines[lines.index("┃ Too long") - 2].startswith("3 + 222")
    assert "three" in moved[moved.line_like(drawn(), 6)].plain
    for patch in (PATCH.replace("{long}", "2"), ""):
        assert at(drawn(comment, patch=patch), "On a:2, which has changed") == comment


def test_all_comments_make_one_prompt_in_the_order_of_the_files():
    comments = [at(drawn(), line)._replace(text=text) for line, text in (("31mx", "Why\nred?"), ("- two", "Keep"))]
    assert review.as_prompt("Also test it.", comments).split("\n\n") == [
        "Also test it.",
        "Address these review comments on your changes.",
        "a:2 (removed)\n> -two\nKeep",
        "b:1\n> +\\x1b[31mx\nWhy\nred?",
    ]
