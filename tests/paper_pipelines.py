"""Simulates pipelines of many kinds, and writes their traces. All times are microseconds.

Computation and messages have a stream each, as with NCCL. A message moves once both of its ends have started, and a
kernel that holds several messages ends with the last. The simulation shares no code with the replay that it checks.
"""

import random
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from paper import ALL_REDUCE, GEMM, POINTWISE, Paper

SEND_RECEIVE = "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)"
SCHEDULES = ("gpipe", "1f1b", "interleaved")
COMPUTE_STREAM, MESSAGE_STREAM = 7, 20


@dataclass(frozen=True)
class Pipeline:
    stages: int = 4
    micro_batches: int = 4
    schedule: str = "gpipe"
    layers: int = 2  # in each stage
    attention_us: float = 500  # forward, as is the matmul; backward takes twice as long
    matmul_us: float = 1500
    transfer_us: float = 50
    imbalance: tuple[float, ...] = ()  # a factor on each stage's matmuls
    jitter: float = 0  # the share by which a kernel's time varies
    copies: int = 1  # of the whole pipeline, for data parallelism
    waits_for_sends: bool = True  # if not, computation goes on while a send waits for its receiver
    buffers_sends: bool = False  # each message has its own kernel, and a send does not wait for its receiver
    host_waits: bool = False  # the host syncs after each exchange, as with Megatron's `batch_p2p_sync`
    names_peers: bool = False  # in kernels that hold one message
    has_all_reduce: bool = True  # of all ranks, at the end of the step
    clock_spread_us: float = 0
    seed: int = 0


class Pass(NamedTuple):
    """One micro-batch on one part of the model. An interleaved schedule has two parts on each stage."""

    is_backward: bool
    micro_batch: int
    part: int


class Message(NamedTuple):
    after: Pass
    before: Pass


def random_pipeline(seed):
    draw = random.Random(seed)
    stages, schedule = draw.choice([2, 3, 4, 4, 6, 8]), draw.choice(SCHEDULES)
    unevenness = draw.choice([0, 0.1, 0.5])
    return Pipeline(
        stages=stages,
        micro_batches=stages * draw.choice([1, 2]) if schedule == "interleaved" else draw.choice([1, 2, 3, 4, 8, 12]),
        schedule=schedule,
        layers=draw.choice([1, 2, 3]),
        attention_us=draw.uniform(200, 2000),
        matmul_us=draw.uniform(400, 2000),
        transfer_us=draw.choice([20, 50, 200, 1000]),
        imbalance=tuple(1 + draw.uniform(0, unevenness) for _ in range(stages)),
        jitter=draw.choice([0, 0.02]),
        copies=draw.choice([1, 1, 2]) if stages <= 4 else 1,
        waits_for_sends=draw.random() < 0.7,
        host_waits=draw.random() < 0.2,
        names_peers=schedule == "gpipe" and draw.random() < 0.3,
        has_all_reduce=draw.random() < 0.7,
        clock_spread_us=draw.choice([0, 300, 1e6]),
        buffers_sends=draw.random() < 0.25,
        seed=seed,
    )


def _parts(job):
    return job.stages * (2 if job.schedule == "interleaved" else 1)


def _incoming(job, one):
    part = one.part + (1 if one.is_backward else -1)
    return [Message(one._replace(part=part), one)] if 0 <= part < _parts(job) else []


def _outgoing(job, one):
    part = one.part + (-1 if one.is_backward else 1)
    return [Message(one, one._replace(part=part))] if 0 <= part < _parts(job) else []


def _passes(job, stage):
    """In the order in which the stage runs them: some forward ones to warm up, and then the two kinds in turn."""
    rounds = [range(job.micro_batches)]
    warm_up = job.micro_batches if job.schedule == "gpipe" else job.stages - stage - 1
    if job.schedule == "interleaved":
        rounds = [range(first, first + job.stages) for first in range(0, job.micro_batches, job.stages)]
        warm_up = 2 * warm_up + job.stages
    parts = range(stage, _parts(job), job.stages)
    forward = [Pass(False, batch, part) for batches in rounds for part in parts for batch in batches]
    backward = [Pass(True, batch, part) for batches in rounds for part in reversed(parts) for batch in batches]
    in_turn = [one for pair in zip(forward[warm_up:], backward, strict=False) for one in pair]
    return forward[:warm_up] + in_turn + backward[len(in_turn) // 2 :]


def _program(job, stage):
    """Passes, and between them lists of the messages that share a kernel."""
    program, sent = [], []
    for one in _passes(job, stage):
        received = _incoming(job, one)
        # 1F1B would deadlock if a send and a receive with one neighbour did not share a kernel.
        with_one = sent and received and sent[0].before.part == received[0].after.part
        shares = job.schedule == "1f1b" and with_one and not job.buffers_sends
        program += [sent + received, one] if shares else [sent, received, one]
        sent = _outgoing(job, one)
    return [entry for entry in (*program, sent) if entry]


def _programs_in_slots(job):
    """All stages run a pass if they can, and then exchange all that those passes made in one kernel each."""
    left = [_passes(job, stage) for stage in range(job.stages)]
    programs, done = [[] for _ in left], set()
    while any(left):
        ready = [own.pop(0) for own in left if own and all(one.after in done for one in _incoming(job, own[0]))]
        assert ready, "the schedule deadlocks"
        done.update(ready)
        messages = [message for one in ready for message in _outgoing(job, one)]
        for stage, program in enumerate(programs):
            program += [one for one in ready if one.part % job.stages == stage]
            own = [message for message in messages if stage in {one.part % job.stages for one in message}]
            program += [own] if own else []
    return programs


class _Rank:
    def __init__(self, job, rank, started):
        self.job, self.rank, self.started = job, rank, started
        self.stage, self.copy = divmod(rank, job.copies)
        self.paper = Paper(process=100 + rank, distributedInfo={"rank": rank, "world_size": job.stages * job.copies})
        self.draw = random.Random(f"{job.seed} {rank}")
        self.host = self.computed = self.exchanged = 0
        self.arrived = {}  # when each pass had its input

    def run(self, program, steps):
        """Yields while it waits for another rank."""
        job = self.job
        for step in range(steps):
            began = self.host
            for entry in program:
                if isinstance(entry, Pass):
                    self.compute(entry)
                    continue
                members = 1 if job.buffers_sends else 2
                arrives = not job.buffers_sends or entry[0].after.part % job.stages == self.stage
                meetings = [(step, self.copy, message) for message in entry]
                yield from self.meet(SEND_RECEIVE, meetings, members, arrives=arrives)
                self.arrived |= {message.before: self.exchanged for message in entry}
                if job.names_peers and len(entry) == 1:
                    self.name_peer(entry[0])
                if job.host_waits:
                    self.sync()
            if job.has_all_reduce:
                yield from self.meet(ALL_REDUCE, [step], job.stages * job.copies)
            self.computed = max(self.computed, self.exchanged)
            self.kernel("aten::add_", POINTWISE, 400)
            self.sync()
            self.paper.step(began, self.host - began)

    def compute(self, one):
        job = self.job
        self.computed = max(self.computed, self.exchanged if job.waits_for_sends else self.arrived.get(one, 0))
        factor = 2 if one.is_backward else 1
        for _ in range(job.layers):
            self.kernel("aten::mm", GEMM, factor * job.matmul_us * (job.imbalance[self.stage] if job.imbalance else 1))
            self.kernel("attention", None, factor * job.attention_us)
            self.kernel("aten::gelu", POINTWISE, 50)

    def kernel(self, op, kernel, time_us):
        time_us *= 1 + self.job.jitter * self.draw.uniform(-1, 1)
        start = max(self.host + 14, self.computed + 1)
        if kernel:
            self.paper.op(op, self.host, 8).launch(kernel, self.host + 4, start, time_us)
        else:
            self.paper.sdpa(self.host, start, time_us)
        self.host, self.computed = self.host + 20, start + time_us

    def meet(self, kernel, meetings, members, *, arrives=True):
        """Waits until so many `members` have arrived. The receiver of a buffered message is none of them."""
        start = max(self.host + 14, self.computed + 1, self.exchanged + 1)
        for meeting in meetings if arrives else ():
            self.started[meeting].append(start)
        while any(len(self.started[meeting]) < members for meeting in meetings):
            yield True
        # The two ends of a message do not finish in quite the same instant.
        late_us = self.draw.uniform(0, 10) if self.job.jitter else 0
        all_there = max(start, *(max(self.started[meeting]) for meeting in meetings))
        self.exchanged = all_there + self.job.transfer_us + late_us
        self.paper.launch(kernel, self.host + 4, start, self.exchanged - start, stream=MESSAGE_STREAM)
        self.host += 20

    def name_peer(self, message):
        sender, receiver = (one.part % self.job.stages * self.job.copies + self.copy for one in message)
        fields = {"Collective name": "recv", "Src Rank": sender}
        if sender == self.rank:
            fields = {"Collective name": "send", "Dst Rank": receiver}
        elements = 100_000 if self.job.buffers_sends else 8_000_000
        sizes = {"dtype": "BFloat16", "In msg nelems": elements, "Out msg nelems": elements}
        self.paper.events[-1]["args"] |= fields | sizes

    def sync(self):
        end = max(self.host, self.computed, self.exchanged) + 2
        self.paper.call("cudaDeviceSynchronize", self.host, end - self.host)
        self.host = end


def run_pipeline(job, steps=3):
    """A paper for each rank. Rank r is stage r // copies."""
    is_in_slots = job.schedule == "interleaved" and not job.buffers_sends
    programs = _programs_in_slots(job) if is_in_slots else [_program(job, stage) for stage in range(job.stages)]
    started = defaultdict(list)
    ranks = [_Rank(job, rank, started) for rank in range(job.stages * job.copies)]
    running = [rank.run(programs[rank.stage], steps) for rank in ranks]
    while running:
        running = [rank for rank in running if next(rank, False)]
    for rank in ranks:
        offset_us = rank.draw.uniform(0, job.clock_spread_us)
        for event in rank.paper.events:
            event["ts"] += offset_us
    return [rank.paper for rank in ranks]


def steady_step_ms(job):
    """Without the first step, which all ranks begin at once."""
    steps = [event for event in run_pipeline(job, 5)[0].events if event["name"].startswith("ProfilerStep")]
    return sum(step["dur"] for step in steps[1:]) / len(steps[1:]) / 1000
