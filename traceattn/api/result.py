"""What reports, comparisons and benchmarks have in common: every way to show and save them."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from traceattn.api.outputs import FORMATS, refuse_to_replace_foreign, result_path
from traceattn.errors import TraceError
from traceattn.files import atomic_write, refuse_to_replace, with_checksum
from traceattn.render.document import Document
from traceattn.trace.privacy import showable_summary

if TYPE_CHECKING:
    import pandas as pd

    from traceattn.replay.study import Study

# Python holds the bytes of a file name that is not UTF-8 as these, and JSON cannot.
_SURROGATE = re.compile("[\ud800-\udfff]")


def data_frame(columns: Mapping[str, Any]) -> "pd.DataFrame":
    import pandas as pd

    frame = pd.DataFrame(columns)
    # A column of figures that are all unknown is still numeric.
    figures = [name for name in frame if re.search(r"_(ms|us|mb|call|low|high|peak|per_s)$|tflops$", str(name))]
    return frame.astype(dict.fromkeys(figures, float))


def _plain_number(value: Any) -> Any:
    """numpy's scalars are the only foreign type that a result can hold."""
    return value.item()


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_surrogates, value))
    return _SURROGATE.sub("\ufffd", value) if isinstance(value, str) else value


def to_json(record: object) -> bytes:
    try:
        return msgspec.json.encode(record, enc_hook=_plain_number)
    except UnicodeEncodeError:
        return msgspec.json.encode(_without_surrogates(msgspec.to_builtins(record, enc_hook=_plain_number)))


class Result(ABC):
    _inputs: Sequence[str] = ()  # the files that it was made from, which saving it never replaces
    _studies: Sequence["Study"] = ()  # of a report or a comparison, for the Markdown's reproducer

    @property
    def _summary(self) -> Any:
        return self._showable

    @_summary.setter
    def _summary(self, summary: Any) -> None:
        """Every format is written from it, so this is where hosts and secrets are taken out."""
        self._showable = showable_summary(summary)

    @abstractmethod
    def _document(self) -> Document: ...

    @abstractmethod
    def _figures(self) -> list[Any]: ...

    def _detailed_document(self) -> Document:
        """With the sections that take time to work out, which the first screen should not pay for."""
        return self._document()

    def _page_document(self) -> Document:
        """The page can hold long tables for its search, which the other formats should not pay for."""
        return self._detailed_document()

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

            return to_text(document_of(self, details=details), details=details)
        if format == "markdown":
            from traceattn.render.markdown import MARKDOWN_COMMENT, to_markdown
            from traceattn.sharing.appendix import appendix_of

            return with_checksum(to_markdown(self._detailed_document(), appendix_of(self._studies)), MARKDOWN_COMMENT)
        if format == "html":
            from traceattn.render.html import to_page

            return to_page(self._page_document(), self._figures())
        raise TraceError(f"the format {format!r} is not known. Use text, markdown, html or json.")

    def save(
        self, path: str | os.PathLike[str], *, format: str | None = None, details: bool = False, overwrite: bool = False
    ) -> Path:
        """Write it atomically, in the format that the suffix names: .txt, .md, .html or .json.

        In a folder, such as `results/`, the file is named after the result and the format: `report.txt` by default.
        A file that is not a result of traceattn's is replaced only with `overwrite`, and an input never is.
        """
        path = result_path(path, type(self).__name__.lower(), format)
        format = format or FORMATS.get(path.suffix.lower())
        if format is None:
            raise TraceError(f"{path}: its suffix names no format. Use .txt, .md, .html or .json, or give the format.")
        refuse_to_replace(path, self._inputs)
        if not overwrite:
            refuse_to_replace_foreign(path)
        content = self.render(format, details=details).encode(errors="replace")
        with atomic_write(path) as file:
            file.write(content)
        return path

    def _json(self) -> bytes:
        return to_json(self._summary)

    def __repr__(self) -> str:
        return self.render().rstrip("\n")

    def _repr_html_(self) -> str:
        from traceattn.render.html import to_fragment

        return to_fragment(self._detailed_document())


# The rest of the package reaches into a result through these. They are functions, since every method is a promise.


def summary_of(result: Result) -> Any:
    return result._summary


def document_of(result: Result, *, details: bool = False) -> Document:
    return result._detailed_document() if details else result._document()


def inputs_of(result: Result) -> Sequence[str]:
    return result._inputs


def set_inputs(result: Result, locations: Sequence[str]) -> None:
    result._inputs = locations
