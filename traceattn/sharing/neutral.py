"""Neutral stand-ins for the names of the user's own ranges, modules, optimizers, autograd Functions and code."""

import re
from collections import defaultdict

from traceattn.attention.linear import LINEAR_FRAME, LINEAR_OP
from traceattn.attention.regions import known_ops
from traceattn.timeline import collective_names, host_names
from traceattn.timeline.host_names import SERVING_STEP
from traceattn.trace.events import ENGINE_PREFIX, numbering

# Ranges that torch or a framework makes, and that the analysis reads.
_KNOWN_RANGES = [
    re.compile(pattern)
    for pattern in (
        r"^(Optimizer\.\w+#|enumerate\(DataLoader\)|## Call Compiled|Torch-Compiled)",
        r"^(Distributed\w+\.|FullySharded|DataParallel\.forward$|traceattn: gc\.collect$)",
        SERVING_STEP,
        collective_names.HOST_ANNOTATION,
        collective_names.DEVICE_ANNOTATION,
        host_names.PROFILER_STEP,
        host_names.HOST_COLLECTIVE,
        host_names.GUARDS,
        host_names.COMPILATION,
        host_names.GRAPH_RECORDING,
    )
]
_FSDP_MODULE = re.compile(r"(?<=\().+(?=\)$)")  # as in `FSDP::all_gather (layers.0)`
_TORCH_CLASS = re.compile(
    r"Sequential|Module(List|Dict)|Identity|Flatten|Linear|Embedding(Bag)?|Conv(Transpose)?\dd|Dropout(\dd)?"
    r"|(Layer|RMS|Group|SyncBatch)Norm|(Batch|Instance)Norm\dd|(Adaptive)?(Max|Avg)Pool\dd|GELU|(Leaky)?ReLU|SiLU|Tanh"
    r"|Sigmoid|(Log)?Softmax|(CrossEntropy|MSE|NLL)Loss|MultiheadAttention|Transformer((En|De)coder(Layer)?)?|LSTM|GRU"
    r"|(Distributed|FullySharded)?DataParallel|OptimizedModule"
    r"|DataLoader|TensorDataset|(Seq2Seq)?TrainingArguments|SFTConfig|Trainer|Accelerator"  # a script builds these
)
_OPTIMIZER_RANGE = re.compile(r"(Optimizer\.\w+#)(.+?)(\.\w+)?", re.DOTALL)  # as `Optimizer.step#AdamW.step`
_TORCH_OPTIMIZER = re.compile(
    r"(N|R|Sparse)?Adam|Adam(W|ax)|Ada(delta|factor|grad)|A?SGD|LBFGS|Muon|RMSprop|Rprop|ZeroRedundancyOptimizer"
)
# An autograd Function's ops are `Name` and `NameBackward`, or `CppNode<Name>` in C++. torch's built-in nodes end in a
# digit, as `MmBackward0`, and its other ops have a namespace.
_FUNCTION_OP = re.compile(rf"({ENGINE_PREFIX})?(?!\w+Backward\d$)(\w+?)(Backward)?")
_CPP_FUNCTION = re.compile(r"(?<=CppNode<).+?(?=>?$)", re.DOTALL)
_TORCH_FUNCTION = re.compile(
    r"(Compiled|Checkpoint|RegisterPostBackward)Function(Backward)?|_DDPSink|SyncBatchNorm|BackwardHookFunction"
    r"|_(To|From)TorchTensor|Redistribute|detach_?"
)


def is_known_range(name: str) -> bool:
    return any(known.search(name) for known in _KNOWN_RANGES)


def _is_attention_function(name: str) -> bool:
    return bool(known_ops(name) or known_ops(f"{name}Backward") or re.search(LINEAR_OP, name))


class NeutralNames:
    """A name has the same stand-in wherever it stands, so that figures add up as they did."""

    def __init__(self, autograd_functions: set[str]) -> None:
        self._autograd_functions = autograd_functions
        self._numbers: defaultdict[str, defaultdict] = defaultdict(numbering)

    def _numbered(self, stem: str, name: str) -> str:
        return f"{stem}{self._numbers[stem][name] + 1}"

    def range(self, name: str) -> str:
        if name.startswith("FSDP::"):
            return _FSDP_MODULE.sub(lambda path: self.module_path(path[0]), name)
        if parts := _OPTIMIZER_RANGE.fullmatch(name):
            return parts[1] + self.optimizer(parts[2]) + (parts[3] or "")
        return name if is_known_range(name) else self._numbered("range", name)

    def optimizer(self, name: str) -> str:
        return name if _TORCH_OPTIMIZER.fullmatch(name) else self._numbered("Optimizer", name)

    def op(self, name: str) -> str:
        """Only an autograd Function's changes. Those of attention libraries stay, as the analysis reads them."""
        parts = _FUNCTION_OP.fullmatch(name)
        if parts is None:
            return _CPP_FUNCTION.sub(lambda found: self._numbered("Function", found[0]), name)
        engine, function, backward = parts.groups("")
        is_function = function in self._autograd_functions or function[0].isupper()
        is_known = _TORCH_FUNCTION.fullmatch(function) or _is_attention_function(function)
        return engine + self._numbered("Function", function) + backward if is_function and not is_known else name

    def module_class(self, name: str) -> str:
        return name if _TORCH_CLASS.fullmatch(name) else self._numbered("Module", name)

    def module_path(self, path: str) -> str:
        """The numbers of repeated layers stay. The outermost module goes by its class."""
        return ".".join(
            part
            if part.isdecimal()
            else self.module_class(part)
            if part[:1].isupper()
            else self._numbered("part", part)
            for part in path.split(".")
        )

    def file(self, name: str) -> str:
        return f"{self._numbered('file', name)}.py"

    def function(self, name: str) -> str:
        is_known = name in ("forward", "backward", "<module>", "<lambda>") or re.search(LINEAR_FRAME, f": {name}")
        return name if is_known else self._numbered("function", name)
