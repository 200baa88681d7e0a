"""What reports, comparisons and benchmarks have in common: every way to show and save them."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from traceattn.errors import TraceError
from traceattn.files import atomic_write
from traceattn.kineto.source import Source
from traceattn.render.document import Document

if TYPE_CHECKING:
    import pandas as pd

FORMATS = {".txt": "text", ".md": "markdown", ".html": "html", ".htm": "html", ".json": "json"}


def data_frame(columns: Mapping[str, Any]) -> "pd.DataFrame":
    import pandas as pd

    frame = pd.DataFrame(columns)
    # A column of figures that are all unknown is still numeric.
    figures = [name for name in frame if re.search(r"_(ms|us|mb|call|low|high|peak|per_s)$|tflops$", str(name))]
    return frame.astype(dict.fromkeys(figures, float))


def refuse_to_replace_trace(path: Path) -> None:
    if not path.is_file():
        return
    try:
        with Source(str(path)) as source:
            head = next(source.chunks(), b"")
    except TraceError:
        return
    if re.search(rb'\A[^<]{0,4}[{\[](?s:.*)"(traceEvents|ph)"\s*:', head):
        raise TraceError(f"{path}: is a trace, and would be lost. Write the result to another path.")


class Result(ABC):
    _summary: Any

    @abstractmethod
    def _document(self) -> Document: ...

    @abstractmethod
    def _figures(self) -> list[Any]: ...

    @property
    def verdict(self) -> str:
        """The answer in a sentence or two."""
        return self._summary.verdict

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, as Python objects."""
        return msgspec.json.decode(self._json())

    def render(self, format: str = "text", *, details: bool = False) -> str:
        """As `text`, `markdown`, `html` or `json`. With `details`, text has every section, as the others always do."""
        if format == "json":
            return msgspec.json.format(self._json(), indent=2).decode() + "\n"
        if format == "text":
            from traceattn.render.terminal import to_text

            return to_text(self._document(), details=details)
        if format == "markdown":
            from traceattn.render.markdown import to_markdown

            return to_markdown(self._document())
        if format == "html":
            from traceattn.render.html import to_page

            return to_page(self._document(), self._figures())
        raise TraceError(f"the format {format!r} is not known. Use text, markdown, html or json.")

    def save(self, path: str | os.PathLike[str], *, format: str | None = None, details: bool = False) -> Path:
        """Write it atomically, in the format that the suffix names: .txt, .md, .html or .json."""
        path = Path(path).expanduser()
        format = format or FORMATS.get(path.suffix.lower())
        if format is None:
            raise TraceError(f"{path}: its suffix names no format. Use .txt, .md, .html or .json, or give the format.")
        refuse_to_replace_trace(path)
        content = self.render(format, details=details).encode()
        with atomic_write(path) as file:
            file.write(content)
        return path

    def _json(self) -> bytes:
        # numpy's scalars are the only foreign type that a result can hold.
        return msgspec.json.encode(self._summary, enc_hook=lambda value: value.item())

    def __repr__(self) -> str:
        return self.render().rstrip("\n")

    def _repr_html_(self) -> str:
        from traceattn.render.html import to_fragment

        return to_fragment(self._document())
