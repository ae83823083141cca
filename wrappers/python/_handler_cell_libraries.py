"""Displays for Pillow, plotly, data frames and IPython."""

from __future__ import annotations

import io
import sys

from _handler_cell_channel import cell
from _handler_cell_display import add_json, display, is_instance, publish
from _handler_cell_imports import load
from _handler_cell_values import MAX_ITEMS
from _handler_values import parse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STAND_IN = "_handler_cell_ipython"
_NOTEBOOK_COLUMNS = 20
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def forms_of(value: Any) -> dict[str, Any] | None:
    """For objects whose own methods would give one picture twice, or open a browser."""
    if is_instance(value, "PIL.Image", "Image") and value.width and value.height:
        picture = io.BytesIO()
        (value if value.mode in _PNG_MODES else value.convert("RGBA")).save(picture, "PNG")
        return {"image/png": picture.getvalue()}
    return _plotly_forms(value) if is_instance(value, "plotly.basedatatypes", "BaseFigure") else None


def _plotly_forms(figure: object) -> dict[str, Any]:
    plotly = __import__("plotly.io").io
    return {
        "text/plain": "<plotly figure>",
        "text/html": plotly.to_html(figure, include_plotlyjs="cdn", full_html=False),
        "application/vnd.plotly.v1+json": parse(plotly.to_json(figure).encode()),
    }


def add_columns(bundle: dict[str, Any], frame: Any) -> None:
    kind = "application/vnd.handler.columns+json"
    if load("_handler_cell_convert").count_items(frame) > MAX_ITEMS:
        cell.warn(f"the {kind} form was left out, as it has more than {MAX_ITEMS:,} items.")
    elif is_instance(frame, "polars", "DataFrame"):
        add_json(bundle, kind, frame.to_dict(as_series=False))
    elif len(columns := {str(name): column.tolist() for name, column in frame.items()}) == frame.shape[1]:
        add_json(bundle, kind, columns)
    else:
        cell.warn(f"the {kind} form was left out, as two columns have the same name.")


def adapt_pandas(module: Any) -> None:
    """Outside a notebook, pandas hides the columns that do not fit a terminal of 80 characters."""
    if hasattr(module, "set_option"):  # and so is not the user's own module
        module.set_option("display.max_columns", _NOTEBOOK_COLUMNS)


def adapt_pillow(module: Any) -> None:
    def show(self: object, title: object = None, **_: object) -> None:
        display(self)

    module.Image.show = show


def adapt_plotly(module: Any) -> None:
    def show(fig: object, *_: object, **__: object) -> None:
        publish(_plotly_forms(fig))

    module.show = show


def clear_output(wait: bool = False) -> None:
    """What has been sent cannot be taken back."""


def publish_display_data(data: dict[str, Any], *_: object, **__: object) -> None:
    publish(data)


def adapt_ipython(module: Any) -> None:
    """Without a shell of its own, IPython would only print."""
    for function in (display, clear_output, publish_display_data):
        if function.__name__ in vars(module):
            setattr(module, function.__name__, function)


def redirect_imports(tree: Any) -> None:
    """Without IPython, give a cell's own imports of `IPython.display` our stand-in. No library can then find it."""
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    if "IPython" in sys.modules or any(finder.find_spec("IPython", None) for finder in finders):
        return
    ast = load("ast")
    load(_STAND_IN)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level:
            is_whole = node.module == "IPython" and [alias.name for alias in node.names] == ["display"]
            if is_whole:
                node.names[0].name, node.names[0].asname = "_module", node.names[0].asname or "display"
            if is_whole or node.module in ("IPython.display", "IPython.core.display"):
                node.module = _STAND_IN
        elif isinstance(node, ast.Import):
            for alias in node.names:
                if alias.name == "IPython.display" and alias.asname:
                    alias.name = _STAND_IN
