"""Plots, tables and other rich results of Python and JavaScript."""

import io

import pytest

from agentguard import RichResult, Sandbox

from support.sdk import activate_environment, box, program  # noqa: F401  fixtures
from support.user import SYSTEM_PATH, need

# ruff: noqa: F811

PNG = b"\x89PNG\r\n\x1a\n"
TABLE = {"columns": ["a", "b"], "index": [0, 1], "data": [[1, None], [None, "<i>"]], "total_rows": 2}
SHOWN = {
    "python": """
class Shown:
    def __init__(self, bundle): self.bundle = bundle
    def _repr_mimebundle_(self, **_): return self.bundle, {}
def shown(kind, data): return Shown({kind: data})
def png(size): return shown("image/png", b"\\x89PNG\\r\\n\\x1a\\n" + bytes(size))
def repeat(text, times): return text * times
def many(times): display(*range(times))
NaN = float("nan")
""",
    "javascript": """
const shown = (kind, data) => ({ [Symbol.for("Jupyter.display")]: () => ({ [kind]: data }) })
const png = (size) => Buffer.concat([Buffer.from("89504e470d0a1a0a", "hex"), Buffer.alloc(size)])
const repeat = (text, times) => text.repeat(times)
const many = (times) => display(...Array(times).keys())
""",
}


def test_each_language_gives_tables_and_images_within_the_limits(box):
    need("node", SYSTEM_PATH)
    for language, definitions in SHOWN.items():

        def run(code, language=language):
            done = box.run_code(code, language)
            assert done.error is None, (language, code)
            return done

        run(definitions)
        assert run("[1, 2]").results == []
        [table] = run('[{"a": 1}, {"a": NaN, "b": "<i>"}]').results
        assert (table.json, "<th>b</th>" in table.html, "<i>" in table.html) == (TABLE, True, False)
        done = run('display({"k": [1]}, 7); png(3_000_000)')
        assert [(one.json, one.png) for one in done.results] == [
            ({"k": [1]}, None),
            (None, None),
            (None, PNG + bytes(3_000_000)),
        ]
        assert (done.results[1], done.truncated) == (RichResult("7"), False)
        assert run('shown("text/html", repeat("a😀\\x01", 50_000))').results[0].html == "a😀\x01" * 50_000

        for code, count, reason in (
            ("png(8_000_000)", 1, "at most 10000000 characters"),
            ("many(51)", 50, "at most 50"),
            ('shown("image/png", "AAAA")', 1, "not a PNG"),
        ):
            done = run(code)
            assert (len(done.results), done.results[0].png, done.truncated) == (count, None, True)
            assert reason in done.stderr

    done = box.run_python("class A:\n def _repr_html_(self): 1 / 0\n def _repr_latex_(self): return '$a$'\nA()")
    assert (done.error, done.results[0].latex, "ZeroDivisionError" in done.stderr) == (None, "$a$", True)
    assert box.run_python("A").results == []

    # The runner holds an interpreter to the limit, also one that ignores it.
    box.run_python("kept = display.__globals__; kept['MAX_RESULT_CHARACTERS'] *= 2")
    assert box.run_python("png(7_000_000)").results[0].png
    assert box.run_python("png(8_000_000)").error.type == "InterpreterExit"
    assert box.run_python("1").fresh


@pytest.mark.slow
def test_matplotlibs_figures_come_as_in_a_notebook(program):
    from PIL import Image

    def reds(image):
        return {color: count for count, color in Image.open(io.BytesIO(image)).getcolors(1 << 24)}.get(
            (255, 0, 0, 255), 0
        )

    activate_environment(program)
    with Sandbox() as box:
        box.run_python("import matplotlib; matplotlib.use('Agg'); import matplotlib.pyplot as plt")
        for code, red in {
            "plt.plot([1, 2], 'r', lw=9)": [True],
            "1": [],
            "plt.bar(0, 1, color='r'); plt.show(); plt.bar(0, 1); plt.show()": [True, False],
            "figure, axes = plt.subplots(); axes.bar(0, 1, color='r'); figure": [True],
            "figure.show()": [True],
            "plt.figure(); None": [],
            "plt.bar(0, 1, color='r'); 1 / 0": [True],
        }.items():
            done = box.run_python(code)
            assert ([reds(one.png) > 100 for one in done.results], done.stderr) == (red, ""), code
        box.run_python("plt.savefig('later.png')")
        assert reds(box.read("later.png")) > 100
    with Sandbox(keep_figures=True) as box:
        assert len(box.run_python("import matplotlib.pyplot as plt; plt.bar(0, 1, color='r')").results) == 1
        assert box.run_python("1").results == []
        assert reds(box.run_python("plt.title('more')").results[0].png) > 100


@pytest.mark.slow
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_data_frame_is_html_and_json(program, library):
    pytest.importorskip(library)
    activate_environment(program)
    with Sandbox() as box:
        [table] = box.run_python(
            f"import {library} as lib; lib.DataFrame({{'a': [1, None], 'b': [None, '<i>']}})"
        ).results
        assert (table.json, "<table" in table.html, "<i>" in table.html) == (TABLE, True, False)
        [table] = box.run_python("lib.Series(range(5000))").results
        assert (len(table.json["data"]), table.json["total_rows"]) == (1000, 5000)
