"""A document as one HTML file that works offline, or as a fragment for a notebook."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from traceattn.quantities import printable
from traceattn.render.document import Code, Document, Items, Table, code_spans


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("traceattn.render"), autoescape=True, trim_blocks=True, lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )  # fmt: skip
    environment.tests.update(
        table=lambda block: isinstance(block, Table),
        list=lambda block: isinstance(block, Items),
        code=lambda block: isinstance(block, Code),
    )
    environment.filters.update(code_spans=lambda sentence: code_spans(printable(sentence)), as_code=Code)
    return environment


def to_fragment(document: Document) -> str:
    """No scripts, and styles that reach only the fragment, since it sits in someone else's page."""
    return _templates().get_template("fragment.html").render(document=document)


def to_page(document: Document, figures: Sequence[Any]) -> str:
    from plotly.offline import get_plotlyjs

    from traceattn.render.figures.style import PRIVATE_CONFIG

    return (
        _templates()
        .get_template("page.html")
        .render(
            document=document,
            figures=[_figure_json(figure) for figure in figures],
            config=PRIVATE_CONFIG,
            plotly=Markup(get_plotlyjs()) if figures else "",
        )
    )


def _figure_json(figure: Any) -> Markup:
    if figure.zoom_data is None:
        text = figure.to_json()
    else:
        text = json.dumps({"layout": figure.layout.to_plotly_json(), "events": figure.zoom_data()})
    # `<` is escaped, so that no name in a figure can end its script element.
    return Markup(text.replace("<", "\\u003c"))
