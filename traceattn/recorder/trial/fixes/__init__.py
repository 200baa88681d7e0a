"""How each fix is applied to a running script. To add one, write an `Application` and name it here."""

from collections.abc import Callable
from functools import partial

from traceattn.recorder.trial.fixes.application import Application
from traceattn.recorder.trial.fixes.backend import PreferBackend
from traceattn.recorder.trial.fixes.channels_last import ChannelsLast
from traceattn.recorder.trial.fixes.compiling import Compile
from traceattn.recorder.trial.fixes.fused_optimizer import FusedOptimizer
from traceattn.recorder.trial.fixes.loader_workers import LoaderWorkers
from traceattn.recorder.trial.fixes.masks import ContiguousMask, IsCausal
from traceattn.recorder.trial.fixes.no_recompute import NoRecompute
from traceattn.recorder.trial.fixes.precision import Bf16, Tf32
from traceattn.recorder.trial.fixes.sdpa import Sdpa

# Later ones wrap earlier ones. So compiling comes first, and sees the model and none of our wrappers.
APPLICATIONS: dict[str, Callable[[], Application]] = {
    "compile": Compile,
    "graphs": partial(Compile, mode="reduce-overhead"),
    "sdpa": Sdpa,
    "contiguous-mask": ContiguousMask,
    "is-causal": IsCausal,
    "cudnn": partial(PreferBackend, "sdpa-cudnn"),
    "flash": partial(PreferBackend, "sdpa-flash"),
    "tf32": Tf32,
    "bf16": Bf16,
    "channels-last": ChannelsLast,
    "fused-optimizer": FusedOptimizer,
    "no-recompute": NoRecompute,
    "no-data-wait": LoaderWorkers,
}
