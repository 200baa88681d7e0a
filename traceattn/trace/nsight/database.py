"""Opening an export without changing it, and reading tables whose names and columns vary with the version."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from traceattn.errors import TraceError
from traceattn.trace.events import Ints

BATCH_ROWS = 50_000  # so many are held as Python objects at once
ABSENT = -1  # in place of NULL, and of a column that this version does not have

NOT_AN_EXPORT = (
    "it is an SQLite database, but not an export of Nsight Systems. Give the file that `nsys export --type=sqlite`, "
    "torch.profiler or `traceattn record` writes."
)
DAMAGED = (
    "it is an SQLite database that is cut off or damaged ({}). Copy it again, or export it anew from Nsight Systems "
    "with `nsys export --type=sqlite`."
)
_VERSION_SUFFIX = re.compile(r"_V\d{1,3}$")


class Export:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        # Only stored tables: a view or a virtual table would run the file's own SQL.
        stored = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0")
        names = sorted(name for (name,) in stored if isinstance(name, str) and re.fullmatch(r"\w+", name, re.ASCII))
        self._tables = {_VERSION_SUFFIX.sub("", name): name for name in names}  # the latest version wins

    @property
    def is_nsight(self) -> bool:
        return "StringIds" in self._tables

    @cached_property
    def strings(self) -> dict[int, str]:
        """By id. The program's output and environment are among them, so take only those that an event names."""
        return dict(self.rows("StringIds", ["id"], ["value"]))

    def batches(
        self, table: str, integers: Sequence[str], texts: Sequence[str] = (), *, needs: Sequence[str] = ()
    ) -> Iterator[list[Any]]:
        """Rows of these columns, each of the type asked for whatever the file holds. None for an absent table."""
        if (name := self._tables.get(table)) is None:
            return
        present = {column for _, column, *_ in self._connection.execute(f"PRAGMA table_info({name})")}
        if missing := [column for column in needs if column not in present]:
            raise TraceError(
                f"its table {name} has no column {missing[0]}, so it is no export of Nsight Systems that can be read. "
                "Export it with a recent `nsys export --type=sqlite`."
            )
        selected = [
            f'ifnull(CAST("{one}" AS INTEGER), {ABSENT})' if one in present else f"{ABSENT}" for one in integers
        ]
        selected += [f"ifnull(CAST(\"{one}\" AS TEXT), '')" if one in present else "''" for one in texts]
        cursor = self._connection.execute(f"SELECT {', '.join(selected)} FROM {name}")
        while batch := cursor.fetchmany(BATCH_ROWS):
            yield batch

    def rows(self, table: str, integers: Sequence[str], texts: Sequence[str] = ()) -> Iterator[Any]:
        return (row for batch in self.batches(table, integers, texts) for row in batch)

    def columns(self, table: str, needed: Sequence[str], optional: Sequence[str] = ()) -> Iterator[dict[str, Ints]]:
        """Each batch of integers as arrays, by column."""
        names = [*needed, *optional]
        for batch in self.batches(table, names, needs=needed):
            yield dict(zip(names, np.array(batch, np.int64).T, strict=True))


@contextmanager
def opened(path: Path) -> Iterator[Export]:
    # `mode=ro` alone would still take locks, and put -wal and -shm files beside a database in WAL mode.
    uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            connection.text_factory = lambda text: text.decode(errors="replace")
            yield Export(connection)
    except (sqlite3.Error, UnicodeDecodeError) as error:  # the latter if SQLite's message quotes garbled text
        raise TraceError(DAMAGED.format(error if isinstance(error, sqlite3.Error) else "garbled text")) from error
