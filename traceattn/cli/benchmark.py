"""The bench command."""

import importlib
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import click

from traceattn.cli.output import Output, options, with_output
from traceattn.errors import TraceError
from traceattn.recorder.bench.names import BACKENDS

MAX_SEQUENCES = 1_000_000

_SIZES = {
    "batch": "Default 4.",
    "heads": "Query heads. Default 16.",
    "kv-heads": "Key and value heads, for grouped-query attention.",
    "length": "Default 1024.",
    "kv-length": "If the keys have another length.",
    "head-dim": "Default 64.",
}


def _numbers(_context: click.Context, _option: click.Parameter, text: str | None) -> list[int] | None:
    """`128,512` or, with counts, `8x880,4x8040`."""
    if text is None:
        return None
    try:
        groups = [
            (int(count) if count else 1, int(value))
            for count, _, value in (item.rpartition("x") for item in text.split(","))
        ]
    except ValueError:
        groups = []
    if not groups or not all(0 < count <= MAX_SEQUENCES and value > 0 for count, value in groups):
        raise click.BadParameter(f"{text!r} is not a list of positive whole numbers, such as 128,512.")
    return [value for count, value in groups for _ in range(count)]


def _words(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> list[str] | None:
    return [word.strip() for text in texts for word in text.split(",")] or None


def _callable(reference: str) -> Callable[..., Any]:
    module, _, name = reference.partition(":")
    sys.path.append("")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise TraceError(f"{reference}: cannot be loaded ({error}). Give module:function.") from error


def _functions(references: tuple[str, ...]) -> dict[str, Callable[..., Any]]:
    """Each by its function's name, or with its module where that name is taken."""
    names = {reference: reference.partition(":")[2] for reference in references}
    taken = Counter([*BACKENDS, *names.values()])
    return {name if taken[name] == 1 else reference: _callable(reference) for reference, name in names.items()}


@click.command()
@options(
    *(click.option(f"--{name}", callback=_numbers, metavar="N[,N...]", help=text) for name, text in _SIZES.items())
)
@click.option(
    "--lengths",
    callback=_numbers,
    metavar="8x880,4x8040",
    help="One batch of mixed lengths: varlen backends make one call, the others one per length.",
)
@click.option("--dtype", multiple=True, callback=_words, metavar="bf16|fp16|fp32", help="Default bf16.")
@click.option("--causal", is_flag=True)
@click.option("--mask", is_flag=True, help="Pass the mask as a tensor.")
@click.option(
    "--like", metavar="TRACE", help="ProfileRun the shapes from a trace, and predict its step under each backend."
)
@click.option("--step-ms", type=float, metavar="MS", help="That trace's step time without the profiler.")
@click.option(
    "--backend",
    "backends",
    multiple=True,
    callback=_words,
    metavar="NAME[,NAME...]",
    help=f"By default all that suit: {', '.join(BACKENDS)}.",
)
@click.option(
    "--custom",
    multiple=True,
    metavar="MODULE:FUNCTION",
    help="Also your own function of (q, k, v), each batch, heads, length, head dim.",
)
@click.option("--forward-only", is_flag=True)
@click.option("--repeats", default=5, show_default=True, metavar="N")
@click.option("--peak-tflops", type=float, help="The GPU's dense peak, if traceattn does not know it.")
@with_output("-o", "--output")
def bench(
    custom: tuple[str, ...], forward_only: bool, lengths: list[int] | None, output: Output, **settings: Any
) -> None:
    """Run attention alone under each backend: device time, host time, TFLOP/s and memory. Lists of sizes are swept."""
    from traceattn.api import benchmark

    functions = _functions(custom)
    output.write(benchmark.bench(custom=functions, backward=not forward_only, lengths=lengths or (), **settings))
