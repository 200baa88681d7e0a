"""Activation checkpointing."""

import ast
from collections.abc import Mapping
from functools import partial

import numpy as np

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.frameworks import call_text, framework_of, recorded_calls
from traceattn.causes.patches import Change, Patch, UnpatchableError
from traceattn.causes.source_files import CallNode
from traceattn.causes.sources import Sources
from traceattn.quantities import counted, ms
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.memory import EditableMemory
from traceattn.replay.study import Study
from traceattn.replay.work import StepWork
from traceattn.timeline.intervals import Intervals, pick
from traceattn.trace.events import Mask
from traceattn.trace.formats.recording import Value

# Without checkpointing neither pass runs a Python hook for each saved tensor. From two host-bound models.
UNHOOKED_HOST_SHARE = Spread(0.72, 0.55, 1.0)
_CHECKPOINT_OPTIONS = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")
# Trainer's argument. From transformers 5.23 on it has both names, and the new one wins where both are given.
_OLD_NAME, _NEW_NAME = "gradient_checkpointing", "activation_checkpointing"
LEAST_RECOMPUTED_OPS = 4  # in one node. Fewer may be a custom backward that happens to run with gradients on


class NoRecompute(Cause[WorkMatch]):
    """Checkpointing runs the forward pass again inside the backward pass, to save memory. Turn it off if the
    activations fit. In transformers it also keeps the cache off, and with a cache packed documents attend to each
    other, so set `use_cache=False`."""

    name, code, cost = "no-recompute", "recomputation", "memory"
    rounds = "nothing"

    def detect(self, step: EditableStep) -> list[WorkMatch] | Absent:
        if not (which := _recomputed(step.work)).any():
            return Absent("nothing is recomputed in the backward pass")
        return [WorkMatch(work=step.work, which=which)]

    def price(self, match: WorkMatch, step: EditableStep) -> None:
        step.remove(match.which)
        step.scale_host(match.which, 0)
        step.scale_host(step.work.in_model, UNHOOKED_HOST_SHARE)
        step.memory_edits.append(partial(_keep_activations, step.work))

    def describe(self, match: WorkMatch, study: Study) -> Words:
        cost = ms(match.time_ms)
        if not match.work.platform.is_cpu:
            cost += f" and {counted(match.launches, 'launch', 'launches')}"
        return Words(
            title=f"Turn checkpointing off, which repeats {cost}",
            evidence=f"Checkpointing runs the forward pass again inside backward{match.place}: {cost} per step. Turn "
            "it off, for all layers or some, if the activations fit in memory; in a model of your own, call the blocks "
            "directly. In transformers it also keeps use_cache off, without which packed documents get mixed.",
            lines=_lines(study),
            where={"phase": ("backward",)},
        )

    def patch(self, match: WorkMatch, sources: Sources) -> Patch:
        """It may be switched on in several places, and Trainer would switch it on again."""
        changes: list[Change] = []
        if _is_on_in_trainer(sources.framework_values):
            changes += sources.set_in_framework({_name_to_set(sources): "False"})
        switches = [sources.node_of(call) for call in sources.own("checkpointing-switch")]
        for call in (*switches, *sources.calls_named("set_grad_checkpointing")):  # the latter is timm's
            changes += sources.delete(call)
        for call in sources.calls_named("prepare_model_for_kbit_training"):  # PEFT's
            changes += sources.set_arguments(call, use_gradient_checkpointing="False")
        for own in sources.own("checkpoint"):
            changes += sources.replace(call := sources.node_of(own), _called_directly(call))
        if not changes:
            raise UnpatchableError(f"a library switches it on{match.place}, so look for its option")
        for model in sources.noted("model"):
            if model.values.get("has_cache"):
                statement, name = sources.assignment_of(model)
                changes += sources.insert(statement, f"{name}.config.get_text_config().use_cache = False")
        return Patch(changes)


def _is_on_in_trainer(values: Mapping[str, Value]) -> bool:
    return bool(values.get(_OLD_NAME) or values.get(_NEW_NAME))


def _newest_name(values: Mapping[str, Value]) -> str:
    return _NEW_NAME if _NEW_NAME in values else _OLD_NAME


def _name_to_set(sources: Sources) -> str:
    """The one that the script gives, or else the newest that this version of transformers has."""
    calls = [sources.node_of(call) for call in sources.own("trainer")[:1]]
    given = [name for name in (_NEW_NAME, _OLD_NAME) for call in calls if call.argument(name, None) is not None]
    return given[0] if given else _newest_name(sources.framework_values)


def _lines(study: Study) -> tuple[str, ...]:
    """Only a call of `checkpoint` that the recorder saw in the user's code rules out a library's switch."""
    timeline, no_cache = study.timeline, "model.config.get_text_config().use_cache = False"
    if own := [call for call in recorded_calls(timeline, "checkpoint") if not call.library]:
        return (f"block(x)  # in place of checkpoint(block, x), at {own[0].source}",)
    values = next((call.values for call in recorded_calls(timeline, "trainer")), {})
    argument = (call_text(timeline, "trainer", {_newest_name(values): "False"}),)
    if switches := [call for call in recorded_calls(timeline, "checkpointing-switch") if not call.library]:
        in_place = f"{no_cache}  # in place of the call that switches it on, at {switches[0].source}"
        return (in_place, *(argument if _is_on_in_trainer(values) else ()))
    if framework_of(timeline) == "trainer":  # which would switch it on again
        return (*argument, no_cache)
    return (f"model.gradient_checkpointing_disable(); {no_cache}",)


def _called_directly(call: CallNode) -> str:
    """`checkpoint(block, x, use_reentrant=False)` becomes `block(x)`."""
    if call.name != "checkpoint" or not call.node.args or isinstance(call.node.args[0], ast.Starred):
        raise UnpatchableError(f"call the block directly at {call.statement.source}")
    function, *positional = call.node.args
    keywords = [keyword for keyword in call.node.keywords if keyword.arg not in _CHECKPOINT_OPTIONS]
    callee = call.file.code(function)
    callee = callee if isinstance(function, ast.Name | ast.Attribute | ast.Subscript | ast.Call) else f"({callee})"
    return f"{callee}({', '.join(map(call.file.code, [*positional, *keywords]))})"


def _keep_activations(work: StepWork, memory: EditableMemory) -> None:
    """What a recomputation leaves for its backward pass is now held from the forward pass on."""
    blocks, stretches = memory.blocks, _stretches(work)
    if blocks.is_modelled:
        memory.is_known = False  # the shapes do not show what checkpointing saves
        return
    in_step = np.isfinite(blocks.born)
    recomputed = np.flatnonzero(in_step & (stretches.overlap(blocks.place, blocks.place + 1) > 0))
    stretch = np.searchsorted(stretches.start_ns, blocks.place[recomputed], "right") - 1
    last_born = np.zeros(len(stretches.start_ns))
    np.maximum.at(last_born, stretch, blocks.born[recomputed])
    # The block's local variables are freed after its last op, but before the backward pass allocates anything.
    births = np.append(np.sort(blocks.born[in_step]), np.inf)
    is_saved = blocks.freed[recomputed] > births[np.searchsorted(births, last_born, "right")][stretch]
    memory.share[recomputed[~is_saved]] = 0
    # The node that recomputes is that of the block's last op, by when the forward pass had made them all.
    autograd, made = work.timeline.autograd, np.flatnonzero(in_step)
    origin = pick(autograd.origin, autograd.nodes.innermost(stretches.start_ns))
    made_ns = pick(work.timeline.events.start_ns, work.timeline.ops.row_at(origin), 0)
    following = np.minimum(np.searchsorted(blocks.time_ns[made], made_ns), len(made) - 1)
    memory.born[recomputed] = blocks.born[made[following]][stretch]


def _recomputed(work: StepWork) -> Mask:
    return _stretches(work).overlap(work.work.place, work.work.place + 1) > 0


def _stretches(work: StepWork) -> Intervals:
    """From the first to the last op that a node runs again. Those between lack the mark if their inputs are frozen."""
    autograd = work.timeline.autograd
    ops = autograd.recomputed
    _, first, counts = np.unique(autograd.nodes.outermost().innermost(ops.start), return_index=True, return_counts=True)
    least_ops = 1 if recorded_calls(work.timeline, "checkpoint") else LEAST_RECOMPUTED_OPS
    first, counts = first[counts >= least_ops], counts[counts >= least_ops]
    # With the reentrant kind, the block's backward pass runs inside the same node, after the last of them.
    return Intervals.union(ops.start[first], ops.end[first + counts - 1])
