"""Runs the rows of a benchmark, each of which may fail without harm to the others."""

import gc
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from traceattn.errors import TraceError
from traceattn.recorder.bench.backends import CannotRun, Plan, Planner, Tensors, custom_planner, planner, suited
from traceattn.recorder.bench.clocks import add_device_time, check_profiler, time_unprofiled
from traceattn.recorder.bench.inputs import TOLERANCES, Group, check_problem, make_groups, relative_error
from traceattn.recorder.bench.names import BACKENDS
from traceattn.recorder.device import versions
from traceattn.recorder.options import silent
from traceattn.recorder.profiling import refuse_running_profiler
from traceattn.trace.formats.benchmark import BenchRun, Measurement, Problem

MOST_REASON_CHARACTERS = 400


def run(
    problems: Sequence[Problem],
    backends: Sequence[str] | None,
    custom: Mapping[str, Callable[..., Any]],
    backward: bool,
    repeats: int,
    progress: Callable[[str, int, int], object] | None,
) -> BenchRun:
    _check(problems, backends or (), custom, repeats)
    say = progress or silent
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    rows = [
        _Row(problem, name, custom_planner(custom[name]) if name in custom else planner(name), device)
        for problem in problems
        for name in dict.fromkeys([*(suited(problem, device) if backends is None else backends), *custom])
    ]
    total = len(rows) * (2 if on_gpu else 1)
    # The host stays slower after the first profile, so every row is timed before any is profiled.
    for done, row in enumerate(rows):
        say(f"Timing {row}", done, total)
        row.time(backward, repeats)
    if on_gpu:
        check_profiler()
        for done, row in enumerate(rows, len(rows)):
            say(f"Profiling {row}", done, total)
            row.profile()
    say("Done", total, total)
    return BenchRun(
        device=torch.cuda.get_device_name(device) if on_gpu else "CPU",
        compute_capability=torch.cuda.get_device_capability(device) if on_gpu else None,
        measurements=tuple(row.result for row in rows),
        versions=versions(),
        custom=tuple(custom),
    )


def _check(problems: Sequence[Problem], backends: Sequence[str], custom: Mapping[str, object], repeats: int) -> None:
    if repeats < 1:
        raise TraceError(f"repeats must be at least 1, not {repeats}.")
    if unknown := [name for name in backends if name not in BACKENDS and name not in custom]:
        raise TraceError(f"There is no backend named {unknown[0]!r}. Choose from {', '.join(BACKENDS)}.")
    for name, attend in custom.items():
        if name in BACKENDS or not callable(attend):
            raise TraceError(f"{name!r} must be a function of (q, k, v), under a name that no built-in backend has.")
    for problem in problems:
        check_problem(problem)
    refuse_running_profiler()


class _Passes:
    """The forward and the backward pass of a plan, each of which can be repeated on its own."""

    def __init__(self, plan: Plan, with_grad: bool) -> None:
        self._calls = [(call, [t.detach().requires_grad_(with_grad) for t in inputs]) for call, inputs in plan.calls]
        self._leaves = [leaf for _, inputs in self._calls for leaf in inputs]

    def forward(self) -> Tensors:
        outputs = [call(*inputs) for call, inputs in self._calls]
        # Some flash-attn versions return the log-sum-exp too.
        return [output[0] if isinstance(output, tuple) else output for output in outputs]

    def backward(self, keep_graph: bool = True) -> Callable[[], object]:
        outputs = self.forward()
        generator = torch.Generator(outputs[0].device).manual_seed(1)
        upstream = [torch.empty_like(output).normal_(generator=generator) for output in outputs]
        return lambda: torch.autograd.grad(outputs, self._leaves, upstream, retain_graph=keep_graph)


class _Row:
    """One problem under one backend. It holds no tensors between its two visits, so a sweep needs little memory."""

    def __init__(self, problem: Problem, backend: str, plan: Planner, device: torch.device) -> None:
        self.result = Measurement(problem, backend)
        self._problem = problem
        self._plan = plan
        self._device = device
        self._on_gpu = device.type == "cuda"

    def __str__(self) -> str:
        return f"{self.result.backend}, length {self._problem.q_len}"

    def time(self, backward: bool, repeats: int) -> None:
        failure = self._attempt(lambda: self._time(backward, repeats))
        if failure and backward:
            # Some backends have no backward, or no memory for one.
            self.result = Measurement(self._problem, self.result.backend, backward_skipped=failure)
            failure = self._attempt(lambda: self._time(False, repeats))
        if failure:
            self.result = Measurement(self._problem, self.result.backend, skipped=failure)

    def profile(self) -> None:
        if failure := self._attempt(self._profile):
            self.result = Measurement(self._problem, self.result.backend, skipped=failure)

    def _attempt(self, work: Callable[[], None]) -> str | None:
        try:
            work()
        except Exception as error:
            failure = _reason(error)
        else:
            return None
        gc.collect()  # The traceback held the tensors.
        return failure

    @contextmanager
    def _prepared(self, problem: Problem, with_grad: bool) -> Iterator[tuple[_Passes, Plan, list[Group]]]:
        own_random_state = torch.random.fork_rng([self._device] if self._on_gpu else [])  # dropout draws from it
        with torch.inference_mode(False), torch.set_grad_enabled(with_grad), own_random_state:
            groups = make_groups(problem, self._device)
            # torch refuses some backends only for inputs that need a gradient.
            plan = self._plan(problem, [Group(*(t.detach().requires_grad_(with_grad) for t in g)) for g in groups])
            with plan.settings():
                yield _Passes(plan, with_grad), plan, groups

    def _time(self, with_grad: bool, repeats: int) -> None:
        with self._prepared(self._problem, with_grad) as (passes, plan, groups):
            if self._problem.dropout:
                error = self._error_without_dropout(with_grad)
            else:
                error = self._error(plan.to_groups(passes.forward()), groups)
            self.result = replace(
                self.result,
                relative_error=error if math.isfinite(error) else None,
                correct=error <= TOLERANCES[self._problem.dtype],
                forward=time_unprofiled(passes.forward, repeats, self._on_gpu),
                backward=time_unprofiled(passes.backward(), repeats, self._on_gpu) if with_grad else None,
                peak_memory_bytes=self._peak_memory(passes, with_grad) if self._on_gpu else None,
            )

    def _profile(self) -> None:
        forward, backward = self.result.forward, self.result.backward
        if forward:
            with self._prepared(self._problem, backward is not None) as (passes, _, _):
                forward = add_device_time(forward, passes.forward)
                backward = backward and add_device_time(backward, passes.backward())
            self.result = replace(self.result, forward=forward, backward=backward)

    def _error_without_dropout(self, with_grad: bool) -> float:
        """An output with dropout is random, so there is nothing to hold it to."""
        with self._prepared(replace(self._problem, dropout=0.0), with_grad) as (passes, plan, groups):
            return self._error(plan.to_groups(passes.forward()), groups)

    def _error(self, outputs: Tensors, groups: Sequence[Group]) -> float:
        for output, group in zip(outputs, groups, strict=True):
            if (shape := getattr(output, "shape", None)) != group.q.shape:
                given = type(output).__name__ if shape is None else f"shape {tuple(shape)}"
                raise CannotRun(f"It returned {given}, and not a tensor of shape {tuple(group.q.shape)} (B, H, S, D).")
        return relative_error(outputs, groups, self._problem.causal)

    def _peak_memory(self, passes: _Passes, with_grad: bool) -> int:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        if with_grad:
            passes.backward(keep_graph=False)()
        else:
            passes.forward()
        return torch.cuda.max_memory_allocated() - before


def _reason(error: Exception) -> str:
    if isinstance(error, torch.cuda.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return "Out of memory."
    if isinstance(error, CannotRun):
        return str(error)
    if hidden := re.search(r"raised exception (\w+)\(\[?(?:ConstantVariable\(str: )?['\"](.*?)['\"]\)", str(error)):
        return f"{hidden[1]}: {hidden[2]}"  # The backend's own refusal, which torch.compile has wrapped.
    # The compiler's errors go on for pages after their first paragraph.
    text = " ".join(str(error).strip().split("\n\n")[0].split())
    return f"{type(error).__name__}: {text}"[:MOST_REASON_CHARACTERS]
