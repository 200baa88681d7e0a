"""One process that drives several GPUs through nn.DataParallel."""

from dataclasses import dataclass

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.sources import Sources
from traceattn.quantities import ms
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.timeline.categories import FORWARD

# The autograd functions of torch.nn.parallel, and their backward passes.
_COPYING = r"^(Broadcast|Scatter|Gather|ReduceAddCoalesced)(Backward)?$"
# Of the copies' time: DDP all-reduces the gradients in their place, mostly beside the backward pass. Chosen, and never
# measured on several GPUs.
EXPOSED_SHARE = Spread(0.3, 0, 1)


@dataclass(frozen=True, kw_only=True)
class Replicating(WorkMatch):
    gpus: int  # 1 if the trace shows no others


class Ddp(Cause[Replicating]):
    """`nn.DataParallel` copies the model to every GPU in each step, gathers the outputs on the first, and launches all
    forward passes from threads that share Python's lock. Trainer does this when plain `python` starts it with several
    GPUs visible. With a process for each GPU the batch size counts per GPU, so check it. The prediction was never
    measured on several GPUs."""

    name, code = "ddp", "data-parallel"
    lines = ("torchrun --nproc-per-node gpu train.py  # with DistributedDataParallel in place of DataParallel",)
    needs_rewrite, removes_waiting = True, True
    explains = ("exposed-communication", "graphs", "reduce-overhead")

    def detect(self, step: EditableStep) -> list[Replicating] | Absent:
        timeline, work = step.timeline, step.work
        forwards = timeline.annotations.named(r"^DataParallel\.forward$")
        # With one GPU it calls the model directly.
        if not forwards.encloses(timeline.ops.named("^Broadcast$").start).any():
            return Absent("nn.DataParallel does not copy the model to several GPUs")
        return [Replicating(work=work, which=work.under_op(_COPYING), gpus=max(len(timeline.busy_by_gpu), 1))]

    def price(self, match: Replicating, step: EditableStep) -> None:
        step.scale(match.which, EXPOSED_SHARE)
        step.scale_host(match.which, 0)
        step.scale_host((step.work.phase == FORWARD) & ~match.which, Spread(1 / match.gpus, 1 / match.gpus, 1))

    def describe(self, match: Replicating, study: Study) -> Words:
        return Words(
            title="Run a process for each GPU, in place of nn.DataParallel",
            evidence=f"nn.DataParallel copies the model to the other GPUs and gathers their results in every step "
            f"({ms(match.time_ms)}), and one process launches the work of all. Use DistributedDataParallel, which "
            "Trainer does by itself under torchrun. The batch size then counts for each GPU.",
            lines=self.lines,
        )

    def patch_plain(self, match: Replicating, sources: Sources) -> Patch:
        raise UnpatchableError("each process needs its own share of the data, so the script must be changed by hand")
