"""A progress bar on stderr, for work that turns out to take a while on a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

DELAY_S = 1.0


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None] | None]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    show_at_s = time.monotonic() + DELAY_S
    shown: list[Any] = []

    def update(doing: str, done: int, total: int) -> None:
        if not shown and time.monotonic() >= show_at_s:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

            # No refresh thread: it would disturb a benchmark's host timings, and workers are forked.
            columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
            bar = stack.enter_context(
                Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False)
            )
            shown.extend((bar, bar.add_task(doing), 0.0))
        if shown and (time.monotonic() - shown[2] > 0.1 or done == total):
            shown[0].update(shown[1], description=doing, completed=done, total=total, refresh=True)
            shown[2] = time.monotonic()

    with ExitStack() as stack:
        yield update
