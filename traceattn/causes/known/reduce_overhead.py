"""A model whose launches the host cannot issue fast enough."""

import ast
from dataclasses import replace

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.known.compile import compile_lines, compiling
from traceattn.causes.known.launch_overhead import launch_bound, launch_words
from traceattn.causes.patches import Patch
from traceattn.causes.pricing.compiling import compile_model, why_not_compilable
from traceattn.causes.sources import Sources
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study

# Of the host's time for the model's launches: what is left is guards, copies into static buffers and two replays.
GRAPHED_HOST_SHARE = Spread(0.3, 0.1, 0.8)
MODE = '"reduce-overhead"'


class ReduceOverhead(Cause[Match]):
    """That mode of torch.compile fuses the model's ops and replays its forward and backward passes from CUDA graphs.
    The optimizer and the rest of the loop are still launched op by op, so it gains less than `graphs`, but it is one
    line. Each new shape records another graph."""

    name, code, cost = "reduce-overhead", "launch-overhead", "compiling at the start, and fixed shapes"
    lines = (f"model.compile(mode={MODE})",)
    arguments = {"trainer": {"torch_compile": "True", "torch_compile_mode": MODE}}
    removes_waiting, may_be_the_profilers, compiles = True, True, True
    after, excludes, opened_by = ("compile",), ("compile", "graphs", "pad-dims", "channels-last"), ("bf16", "tf32")

    def detect(self, step: EditableStep) -> list[Match] | Absent:
        study, work = step.study, step.work
        if not study.timeline.has_launches:
            return Absent("it needs a CUDA GPU")
        if len(study.timeline.calls.named("GraphLaunch")):
            return Absent("CUDA graphs run already")
        match = launch_bound(study, in_graphs=False)
        is_advised = (
            (match.is_advised or bool(step.applied))
            and work.platform.is_nvidia
            and study.timeline.host_steps.source != "serving"
        )
        return [Match(is_advised=is_advised, is_worth_a_note=False)]

    def price(self, match: Match, step: EditableStep) -> None:
        if "compile" not in step.applied and not why_not_compilable(step.work):
            compile_model(step)
        step.scale_host(step.work.in_model, GRAPHED_HOST_SHARE)

    def describe(self, match: Match, study: Study) -> Words:
        title = "Compile the model into CUDA graphs, as the GPU waits for its launches"
        words = launch_words(
            study, title, "This mode replays the model's forward and backward passes as one launch each."
        )
        return replace(words, lines=compile_lines(study, f"mode={MODE}"))

    def patch_plain(self, match: Match, sources: Sources) -> Patch:
        own = [call for call in sources.calls_named("compile") if call.file.code(call.node.func) != "re.compile"]
        own = [call for call in own if isinstance(call.node.func, ast.Attribute)]
        if own and any(model.values.get("compiled") for model in sources.noted("model")):
            return Patch([change for call in own for change in sources.set_arguments(call, mode=MODE)])
        return Patch(compiling(sources, f"mode={MODE}"))
