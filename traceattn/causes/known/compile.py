"""A model that is not compiled."""

from itertools import islice

import numpy as np

from traceattn.attention.kernel_names import short_name
from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.frameworks import recorded_calls
from traceattn.causes.patches import Change, Patch, UnpatchableError
from traceattn.causes.pricing.compiling import compile_model, fusable_work, new_masks, why_not_compilable
from traceattn.causes.pricing.memory import fuse_away_tensors
from traceattn.causes.sources import Sources
from traceattn.quantities import ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.replay.work import StepWork
from traceattn.timeline.grouping import groups_by_total
from traceattn.trace.events import Mask

LEADERS = 3


class Compile(Cause[WorkMatch]):
    """Elementwise ops, norms and casts each read and write memory, which the compiler's fused kernels do once. It
    also pads matmuls and picks the convolutions' layout. Use `model.compile()`. The wrapper that `torch.compile(model)`
    returns makes Trainer drop the dataset's columns, and saves `_orig_mod.` keys that `from_pretrained` ignores. torch
    ignores `compile()` for its own classes, such as `nn.Sequential`: call the wrapper there, and save the model."""

    name, code, cost = "compile", "not-compiled", "a minute or so of compiling at the start"
    lines = ("model.compile()",)
    after = ("channels-last", "no-anomaly", "no-deterministic", "no-fp64", "foreach")
    arguments = {"trainer": {"torch_compile": "True"}}
    compiles = True

    def detect(self, step: EditableStep) -> list[WorkMatch] | Absent:
        if reason := why_not_compilable(step.work):
            return Absent(reason)
        return [WorkMatch(work=step.work, which=fusable_work(step))]

    def why_unpriced(self, step: EditableStep) -> str | None:
        return "it is predicted only for a GPU" if step.work.platform.is_cpu else None

    def price(self, match: WorkMatch, step: EditableStep) -> None:
        fuse_away_tensors(step, match.which)
        compile_model(step)

    def describe(self, match: WorkMatch, study: Study) -> Words:
        work, fusable = match.work, match.which
        evidence = (
            f"Elementwise ops, norms and casts take {match.time_text}, led by {_leaders(work, fusable)}"
            f"{_classes(work, fusable)}. Each reads and writes memory, which fused kernels do once. "
            "A model of torch's own class, such as nn.Sequential, needs torch.compile(model) instead."
        )
        if (masks := new_masks(work)) and any(which.any() for which, _ in masks.slowed):
            evidence += (
                " Compiled, transformers gives attention a mask, which slows it. The prediction allows for that."
            )
        return Words(
            title=f"Compile the model, to fuse {ms(match.time_ms)} of memory-bound ops",
            evidence=evidence,
            lines=compile_lines(study, ""),
            where={"category": ("elementwise", "norm", "copies")},
        )

    def patch_plain(self, match: WorkMatch, sources: Sources) -> Patch:
        return Patch(compiling(sources, ""))


def _leaders(work: StepWork, which: Mask) -> str:
    timeline = work.timeline
    op = timeline.work_op[work.window][which]
    names = timeline.events.name[np.where(op >= 0, op, work.work.row[which])]
    longest = islice(groups_by_total(work.work.duration_ns[which], names), LEADERS)
    return ", ".join(short_name(timeline.events.names[names[at]]) for at, _, _ in longest)


def _classes(work: StepWork, which: Mask) -> str:
    """The classes of module that hold most of it, which a user could also compile alone."""
    modules = work.study.modules
    types = modules.work.type[work.window]
    known = which & (types >= 0)
    if not known.any():
        return ""
    types = types[known]
    longest = islice(groups_by_total(work.work.duration_ns[known], types), LEADERS)
    return ", and mostly in " + ", ".join(
        f"{modules.types[types[at]]} ({ms(total_ns / work.steps / 1e6)})" for at, _, total_ns in longest
    )


def compile_lines(study: Study, arguments: str) -> tuple[str, ...]:
    """As `compiling` would edit the model that the recorder saw."""
    models = recorded_calls(study.timeline, "model")
    if models and all(model.values.get("is_torchs_class") for model in models):
        return (f"{_wrapping('model', arguments)}  # call this, and save model",)
    return (f"model.compile({arguments})",)


def _wrapping(name: str, arguments: str) -> str:
    return f"compiled_{name} = torch.compile({', '.join(filter(None, (name, arguments)))})"


def compiling(sources: Sources, arguments: str) -> list[Change]:
    """Compiles each model that the script calls itself, with `arguments` such as `mode="max-autotune"`."""
    changes: list[Change] = []
    for model in sources.models():
        statement, name = sources.assignment_of(model)
        if not model.values.get("is_torchs_class"):
            changes += sources.insert(statement, f"{name}.compile({arguments})")
            continue
        # torch ignores compile() here. The wrapper gets a name of its own, so that the model is still what is saved.
        calls = [sources.node_of(call) for call in sources.own("forward") if call.name == model.name]
        calls = [call for call in calls if call.file.code(call.node.func) == name and name.isidentifier()]
        calls = [call for call in calls if statement.function in (call.statement.function, call.file.tree)]
        if calls:
            changes += sources.insert(statement, _wrapping(name, arguments))
            changes += [one for call in calls for one in sources.replace(call, f"compiled_{call.file.code(call.node)}")]
    if not changes:
        raise UnpatchableError("the model is of torch's own class, so call torch.compile(model) in its place by hand")
    return changes
