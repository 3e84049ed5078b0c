"""Collects the plots, tables and other rich results of Python code, by IPython's display protocol.

It is sent as text with `interpreter.py`, under the same rules, and the two share their globals.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# `interpreter.js` has the same limits, and the runner enforces the first two.
MAX_RESULTS = 50
MAX_RESULT_CHARACTERS = 10_000_000  # of one call, with images in base64
MAX_ROWS = 1000
MAX_TEXT = 16_000
_PIECE = 32_000

_MEDIA_TYPES = {
    "png": "image/png",
    "jpeg": "image/jpeg",
    "svg": "image/svg+xml",
    "html": "text/html",
    "markdown": "text/markdown",
    "latex": "text/latex",
    "json": "application/json",
}


def _standard(name: str) -> Any:
    """Import a module of the standard library, and not one of that name in the working directory."""
    searched, sys.path[:] = sys.path[:], filter(None, sys.path)
    try:
        return __import__(name)
    finally:
        sys.path[:] = searched


def _is_a(value: object, module: str, name: str) -> bool:
    """Test for a library's class without importing the library."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def _table(value: Any) -> dict[str, Any] | None:
    """Return the first rows of a data frame, a series or a list of dicts, or None for any other value."""
    if _is_a(value, "pandas", "Series") or _is_a(value, "polars", "Series"):
        value = value.to_frame()
    if _is_a(value, "pandas", "DataFrame"):
        text = value.head(MAX_ROWS).to_json(orient="split", date_format="iso", double_precision=15, default_handler=str)
        return {**_standard("json").loads(text), "total_rows": len(value)}
    if _is_a(value, "polars", "DataFrame"):
        columns, data = value.columns, value.head(MAX_ROWS).rows()
    elif type(value) is list and value and all(type(row) is dict for row in value[:MAX_ROWS]):
        columns = list(dict.fromkeys(key for row in value[:MAX_ROWS] for key in row))[:MAX_ROWS]
        data = [[row.get(key) for key in columns] for row in value[:MAX_ROWS]]
    else:
        return None
    return {"columns": columns, "index": list(range(len(data))), "data": data, "total_rows": len(value)}


def _table_html(table: dict[str, Any]) -> str:
    escape = _standard("html").escape

    def row(tag: str, cells: list[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{'' if one is None else escape(str(one))}</{tag}>" for one in cells) + "</tr>"

    body = "".join(row("td", cells) for cells in table["data"])
    return f"<table><thead>{row('th', table['columns'])}</thead><tbody>{body}</tbody></table>"


def _figure_png(figure: Any) -> bytes:
    figure.savefig(buffer := _standard("io").BytesIO(), format="png", bbox_inches="tight")
    return bytes(buffer.getvalue())


def _encoded(form: str, data: Any) -> str:
    if form == "json":
        return str(_standard("json").dumps(data, default=str, skipkeys=True))
    if isinstance(data, str):  # by the protocol, an image that is text is in base64 already
        return data.encode(errors="replace").decode()
    if form in ("png", "jpeg"):
        return str(_standard("binascii").b2a_base64(data, newline=False).decode())
    return str(data.decode(errors="replace"))


class _PyplotFinder:
    """An import hook that calls `loaded` with pyplot.

    MPLBACKEND would not do: subprocesses inherit it, and `matplotlib.use("Agg")` overrides it.
    """

    def __init__(self, loaded: Any) -> None:
        self._loaded = loaded

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "matplotlib.pyplot":
            return None
        others = (one.find_spec(name, path) for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec: Any = next(filter(None, others), None)
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._loaded(module))
        return spec


class ResultCollector:
    """The rich results of the call that is running."""

    def __init__(self) -> None:
        self._pyplot: Any = None
        self._last_closed: Any = None
        self.begin(keep_figures=False)
        vars(sys.modules["builtins"])["display"] = self.display
        sys.meta_path.insert(0, _PyplotFinder(self._patch_pyplot))

    def begin(self, *, keep_figures: bool) -> None:
        self.truncated = False
        self._keep_figures = keep_figures
        self._results: list[dict[str, str]] = []
        self._drawn: list[object] = []
        self._room = MAX_RESULT_CHARACTERS

    def display(self, *values: object) -> None:
        """Add each value to the call's results, in every format that it has."""
        for value in values:
            self.add(value, repr(value), always=True)

    def add(self, value: Any, text: str, *, always: bool = False) -> None:
        """Add a value if it has a rich format, or with `always` in any case."""
        is_full = len(self._results) >= MAX_RESULTS
        formats = {} if is_full and always else self._formats(value)
        if always and not is_full and not formats and type(value) in (dict, list):
            self._try(formats, "json", lambda: value)
        if is_full and (formats or always):
            self._leave_out(f"a result, since a call has at most {MAX_RESULTS}")
        elif formats or always:
            kept = {}
            for form, data in {"text": _encoded("text", text[:MAX_TEXT]), **formats}.items():
                if len(data) > self._room:
                    self._leave_out(f"a result's {form}, since a call has at most {MAX_RESULT_CHARACTERS} characters")
                elif data:
                    kept[form], self._room = data, self._room - len(data)
            self._results += [kept] if kept else []

    def _leave_out(self, what: str) -> None:
        self.truncated = True
        print(f"[agentguard: left out {what}]", file=sys.stderr)

    def _try(self, formats: dict[str, str], form: str, render: Any) -> None:
        """Add one format. As in a notebook, a failure to render is printed, and is no error of the code."""
        try:
            data = render()
            data = data[0] if type(data) is tuple else data  # the rest is metadata
            if data is not None:
                formats[form] = _encoded(form, data)
        except NotImplementedError:
            pass
        except Exception as error:
            self._leave_out(f"a result's {form}: {type(error).__name__}: {error}")

    def _formats(self, value: Any) -> dict[str, str]:
        formats: dict[str, str] = {}
        if _is_a(value, "matplotlib.figure", "Figure"):
            self._try(formats, "png", lambda: _figure_png(value))
            value.stale = False
            self._drawn.append(value)
            return formats
        # Methods are looked up on the class, since a mock or a proxy claims to have every attribute.
        kind = type(value)
        bundle: dict[str, object] = {}

        def read_bundle() -> None:
            found = value._repr_mimebundle_(include=None, exclude=None)
            bundle.update((found[0] if type(found) is tuple else found) or {})

        if hasattr(kind, "_repr_mimebundle_"):
            self._try(formats, "bundle", read_bundle)
        for form, media_type in _MEDIA_TYPES.items():
            if media_type in bundle:
                self._try(formats, form, lambda key=media_type: bundle[key])
            elif hasattr(kind, method := f"_repr_{form}_"):
                self._try(formats, form, lambda name=method: getattr(value, name)())

        def table() -> object:
            if (found := _table(value)) and "html" not in formats:
                self._try(formats, "html", lambda: _table_html(found))
            return found

        if "json" not in formats:
            self._try(formats, "json", table)
        return formats

    def _patch_pyplot(self, pyplot: Any) -> None:
        """Make `show` add to the results, as a notebook's inline back end does."""
        self._pyplot, save = pyplot, pyplot.savefig

        def show(*_: object, **__: object) -> None:
            self.add_figures()
            self.close_figures()

        def savefig(*args: object, **options: object) -> object:
            # Otherwise it would save a new, blank figure.
            closed = None if pyplot.get_fignums() else self._last_closed
            return (closed.savefig if closed else save)(*args, **options)

        wraps = _standard("functools").wraps
        pyplot.show, pyplot.savefig = wraps(pyplot.show)(show), wraps(save)(savefig)
        pyplot.Figure.show = lambda figure, *_, **__: self.display(figure)

    def add_figures(self) -> None:
        """Add pyplot's open figures, but for empty ones and those that have not changed since they were added."""
        for figure in self._open_figures():
            is_new = figure.stale or not (self._keep_figures or any(figure is one for one in self._drawn))
            if is_new and len(figure.get_children()) > 1:  # the first is its background
                self.display(figure)

    def _open_figures(self) -> list[Any]:
        managers = self._pyplot._pylab_helpers.Gcf.get_all_fig_managers() if self._pyplot else []
        return [manager.canvas.figure for manager in sorted(managers, key=lambda manager: manager.num)]

    def close_figures(self) -> None:
        if not self._keep_figures and self._open_figures():
            self._last_closed = self._pyplot.gcf()
            self._pyplot.close("all")

    def messages(self) -> Iterator[dict[str, object]]:
        """Yield the results in pieces that each fit a frame."""
        for index, formats in enumerate(self._results[:]):
            for form, data in formats.items():
                for start in range(0, len(data), _PIECE):
                    yield {"event": "displayed", "index": index, "format": form, "data": data[start : start + _PIECE]}
