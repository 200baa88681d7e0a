"""Why a faster attention did not make training faster, from a torch.profiler trace."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from traceattn.errors import TraceError
from traceattn.version import __version__

if TYPE_CHECKING:
    from traceattn.api.benchmark import Benchmark, bench
    from traceattn.api.comparison import Comparison, Ranking, compare
    from traceattn.api.loading import load
    from traceattn.api.recording import record, recording
    from traceattn.api.report import Report
    from traceattn.api.sharing import share
    from traceattn.api.trial import Trial, trial

__all__ = [
    "Benchmark",
    "Comparison",
    "Ranking",
    "Report",
    "TraceError",
    "Trial",
    "__version__",
    "bench",
    "compare",
    "load",
    "record",
    "recording",
    "share",
    "trial",
]

# Imported on first use: `traceattn record` must not load numpy before the user's script has set up its threads.
_HOMES = {
    "Benchmark": "benchmark",
    "bench": "benchmark",
    "Comparison": "comparison",
    "compare": "comparison",
    "load": "loading",
    "Ranking": "comparison",
    "record": "recording",
    "recording": "recording",
    "Report": "report",
    "share": "sharing",
    "Trial": "trial",
    "trial": "trial",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'traceattn' has no attribute {name!r}")
    return getattr(import_module(f"traceattn.api.{_HOMES[name]}"), name)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext traceattn` calls this, and gets the cell magic `%%traceattn`."""
    import_module("traceattn.cli.magic").register(shell)


def __dir__() -> list[str]:
    return __all__
