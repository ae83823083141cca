"""Shows matplotlib's figures as its inline backend does. It replaces `show`, and so works with any backend."""

from __future__ import annotations

import functools
import io
import sys
import weakref

from _handler_cell_channel import cell
from _handler_cell_display import add_json, publish
from _handler_cell_values import text_of, warn_of_failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The figures that this cell has shown, each with the hash of its picture.
_shown: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def forms_of(figure: Any) -> dict[str, Any]:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", bbox_inches="tight")
    forms = {"text/plain": text_of(figure), "image/png": picture.getvalue()}
    if cell.is_structured:
        _add_chart(forms, figure)
    _shown[figure] = hash(forms["image/png"])
    figure.stale = False
    return forms


def _add_chart(forms: dict[str, Any], figure: Any) -> None:
    try:
        chart = __import__("e2b_charts").chart_figure_to_dict(figure)
    except ImportError:
        return
    except Exception as error:
        warn_of_failure(figure, "chart", error)
        return
    if chart:
        add_json(forms, "application/vnd.e2b.chart+json", chart)


def _show_if_new(figure: Any) -> None:
    earlier = _shown.get(figure)
    is_empty = len(figure.get_children()) < 2  # the background is one
    if not is_empty and (earlier is None or figure.stale):
        forms = forms_of(figure)
        if _shown[figure] != earlier:
            publish(forms)


def _show_open_figures(draw: bool) -> None:
    registry = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
    if registry is None or not registry.figs:
        return
    try:
        for _, manager in sorted(registry.figs.items()) if draw else ():
            _show_if_new(manager.canvas.figure)
    finally:
        registry.destroy_all()


def end_cell(draw: bool) -> None:
    try:
        _show_open_figures(draw)
    finally:
        _shown.clear()


def adapt_figure(module: Any) -> None:
    @functools.wraps(module.Figure.show)
    def show(self: Any, *_: object, **__: object) -> None:
        publish(forms_of(self))

    module.Figure.show = show


def adapt_pyplot(module: Any) -> None:
    @functools.wraps(module.show)
    def show(*_: object, **__: object) -> None:
        _show_open_figures(draw=True)

    module.show = show
