"""The code that makes a call of another op again."""

import numpy as np

from traceattn.replay.study import Study
from traceattn.sharing.repro.calls import ran_on_tf32
from traceattn.sharing.repro.case import DTYPES, CannotRebuildError, Case, Tensor, Traced, literal
from traceattn.timeline.grouping import groups_by_total
from traceattn.trace.events import Indexes, Rows
from traceattn.trace.inputs import Inputs

# Each op's arguments, in the order of its schema. `name=` is for one that must be passed by its name.
# T: a tensor, or a number in its place. rows, classes: integers that index the first or the second dimension of the
# first argument. n: a number. b: a flag. N, B: lists of those. D: a dtype. ?: it may be None.
_SIGNATURES = {
    "mm bmm matmul mul mul_ div div_ pow pow_ silu_backward": "T T",
    "addmm baddbmm": "T T T beta=n alpha=n",
    "linear": "T T T?",
    "conv1d conv2d conv3d": "T T T? N N N n",
    "convolution": "T T T? N N N b N n",
    "convolution_backward": "T T T N? N N N b N n B",
    "layer_norm native_layer_norm": "T N T? T? n",
    "native_layer_norm_backward": "T T N T T T? T? B",
    "rms_norm": "T N T? n?",
    "group_norm": "T n T? T? n",
    "batch_norm": "T T? T? T? T? b n n b",
    "softmax log_softmax": "T n dtype=D?",
    "_softmax _log_softmax": "T n b",
    "_softmax_backward_data _log_softmax_backward_data": "T T n D",
    "gelu silu relu relu_ tanh sigmoid neg rsqrt sqrt exp clone contiguous": "T",
    "gelu_backward tanh_backward sigmoid_backward copy_": "T T",
    "threshold_backward masked_fill masked_fill_": "T T T",
    "add add_ sub sub_": "T T alpha=n",
    "to": "T D",
    "sum mean": "T N b",
    "dropout native_dropout": "T n b",
    "embedding": "T rows",
    "cross_entropy_loss": "T classes T? n n n",
    "max_pool2d": "T N N N N b",
}
REBUILDABLE = {name: signature.split() for names, signature in _SIGNATURES.items() for name in names.split()}
_DTYPE_BY_NUMBER = {5: "torch.float16", 6: "torch.float32", 7: "torch.float64", 15: "torch.bfloat16"}  # c10's numbers
_PYTHON_NUMBERS = {"fp64": "2.0", "int64": "2"}  # how the profiler records a number that stands for a tensor
MAX_SHAPES_TRIED = 50


def op_cases(study: Study, op: str) -> list[Case]:
    """One for each distinct set of arguments, the longest in all first. `op` is a key of REBUILDABLE."""
    timeline, events = study.timeline, study.timeline.events
    name = next(name for name in REBUILDABLE if name == op)
    # Under autocast an op calls itself with the cast arguments, and that is the call to repeat.
    row = timeline.ops.named(rf"\Aaten::{name}\Z").row_at(timeline.work.place)
    work = np.flatnonzero(row >= 0)
    duration_ns, arguments = timeline.work.duration_ns[work], events.inputs[row[work]]
    cases, failure = [], CannotRebuildError("the trace has no call of it that did any work")
    for at, _, total_ns in list(groups_by_total(duration_ns, arguments))[:MAX_SHAPES_TRIED]:
        alike = work[arguments == arguments[at]]
        try:
            cases.append(_case(study, name, row[alike], alike, total_ns))
        except CannotRebuildError as error:
            failure = error
    if not cases:
        raise failure
    return cases


def _case(study: Study, name: str, rows: Rows, work: Indexes, total_ns: float) -> Case:
    timeline, events = study.timeline, study.timeline.events
    inputs, calls = events.inputs_of(rows[0]), len(np.unique(rows))
    setup, arguments, unknowns = [], [], []
    for position, slot in enumerate(REBUILDABLE[name]):
        keyword, equals, code = slot.rpartition("=")
        value = _argument(inputs, position, code)
        if value.startswith("tensor("):
            setup.append(f"x{position} = {value}")
            value = f"x{position}"
        elif code == "T" and inputs.number(position) is None:
            unknowns.append(f"the number that is argument {position + 1}: here it is 2")
        arguments.append(f"{keyword}{equals}{value}")
    if name.startswith("gelu"):
        unknowns.append("whether it is the tanh approximation: here it is not")
    if name in ("to", "copy_"):
        unknowns.append("on which device each tensor was: here both are on one")
    first = Tensor.at(inputs, 0)
    time_ns = np.bincount(events.name[timeline.work.row[work]], timeline.work.duration_ns[work])
    return Case(
        title=f"aten::{name}, {inputs.describe()} {DTYPES[first.dtype]}",
        calls_per_step=calls / timeline.steps,
        setup=setup,
        call=[f"return torch.ops.aten.{name}({', '.join(arguments)})"],
        forward=Traced(total_ns / calls / 1e3, events.names[time_ns.argmax()]),
        unknowns=unknowns,
        tf32=ran_on_tf32(study, work),
    )


def _argument(inputs: Inputs, position: int, code: str) -> str:
    if not inputs.dims:
        raise CannotRebuildError("its shapes were not recorded")
    value = _recorded(inputs, position, code.removesuffix("?"))
    if value is None and not code.endswith("?"):
        raise CannotRebuildError("the trace does not hold all of its arguments")
    return "None" if value is None else value


def _recorded(inputs: Inputs, position: int, code: str) -> str | None:
    dtype, number = inputs.dtype(position), inputs.number(position)
    if code == "T" and dtype == "Scalar":
        return _PYTHON_NUMBERS["fp64"] if number is None else literal(number)
    if code == "T" and dtype in _PYTHON_NUMBERS and position and not inputs.has_dims(position):
        return _PYTHON_NUMBERS[dtype]
    if code == "T":
        return Tensor.at(inputs, position).code() if dtype else None
    if code in ("rows", "classes"):
        extents = inputs.shape(0)[0 if code == "rows" else 1 :]
        return Tensor.at(inputs, position).code(f"below={literal(extents[0])}") if extents else None
    if code == "D":
        return None if number is None else _DTYPE_BY_NUMBER.get(int(number))
    if code == "n":
        return None if number is None else literal(int(number) if number.is_integer() else number)
    if code == "b":
        return None if inputs.flag(position) is None else literal(inputs.flag(position))
    items = inputs.flags(position) if code == "B" else inputs.signed_numbers(position)
    return literal(items) if items or inputs.values[position : position + 1] == ["[]"] else None
