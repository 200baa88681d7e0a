"""A document as one HTML file that works offline, or as a fragment for a notebook."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from traceattn.render.document import Document, Items, Table, printable


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("traceattn.render"), autoescape=True, trim_blocks=True, lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )  # fmt: skip
    environment.tests.update(table=lambda block: isinstance(block, Table), list=lambda block: isinstance(block, Items))
    return environment


def to_fragment(document: Document) -> str:
    """No scripts, and styles that reach only the fragment, since it sits in someone else's page."""
    return _templates().get_template("fragment.html").render(document=document)


def to_page(document: Document, figures: Sequence[Any]) -> str:
    from plotly.offline import get_plotlyjs

    # `<` is escaped, so that no name in a figure can end its script element.
    data = [Markup(figure.to_json().replace("<", "\\u003c")) for figure in figures]
    plotly = Markup(get_plotlyjs()) if figures else ""
    return _templates().get_template("page.html").render(document=document, figures=data, plotly=plotly)
