"""Taking the profiler out of the replay: how fast the host is without it."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from msgspec import Struct, structs

from traceattn.quantities import share_of
from traceattn.replay import constants
from traceattn.replay.constants import LEAST_QUIET_SHARE, REPLAY_ERROR
from traceattn.replay.costs import NO_HOST, NO_WAITS, Pace
from traceattn.replay.edits import UNCHANGED
from traceattn.replay.plan import DISPATCH_PARTS, FIXED_PARTS, HostPart, Plan
from traceattn.replay.simulation import simulate
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Kind
from traceattn.waits.lasting import Lasting
from traceattn.waits.step_time import StepTime


def least_pace(lasting: Lasting) -> Pace:
    """The fastest that the host can be in another run, in which the same waits may be somewhat shorter."""
    return _pace(lasting, LEAST_QUIET_SHARE * lasting.loading.usual_ms, LEAST_QUIET_SHARE * lasting.long_work.usual_ms)


def lasting_step_ms(lasting: Lasting, plan: Plan | None) -> float:
    """The traced step, less all that the profiler can have caused. A trace of the CPU alone has no plan."""
    if plan is None:
        return lasting.cpu_ops_ms + lasting.loading.mean_ms + lasting.long_work.mean_ms
    return _replay_ms(plan, _pace(lasting, lasting.loading.mean_ms, lasting.long_work.mean_ms))


def omits_waits(step_ms: float, lasting: Lasting, plan: Plan | None) -> bool:
    """Whether a step can be that short only if those waits are left out of it."""
    waits_ms = lasting.loading.usual_ms + lasting.long_work.usual_ms
    if not waits_ms:
        return False
    if plan is None:
        without_ms, with_ms = (LEAST_QUIET_SHARE * (lasting.cpu_ops_ms + more_ms) for more_ms in (0, waits_ms))
    else:
        without_ms, with_ms = (_replay_ms(plan, pace) for pace in (NO_WAITS, least_pace(lasting)))
    return with_ms > max(step_ms, without_ms) * (1 + 2 * REPLAY_ERROR)


def _pace(lasting: Lasting, loading_ms: float, long_work_ms: float) -> Pace:
    return replace(
        NO_WAITS,
        data=share_of(loading_ms, lasting.loading.traced_ms),
        rest=share_of(long_work_ms, lasting.long_work.traced_ms),
    )


def _replay_ms(plan: Plan, pace: Pace) -> float:
    """The wait for other ranks may be their profilers' doing."""
    return simulate(plan, UNCHANGED.without_collectives(), pace)


RANGE_DEVIATIONS = 2
BISECTIONS = 9  # to a fifth of a percent
CANDIDATE_PACES = 9  # tried between the prior pace and the one that gives the true step exactly

Knob = Literal["dispatch", "data", "rest", "holdup"]
StepAtPace = Callable[[Pace], float]  # the unchanged step's replay, in milliseconds


class Prior(Struct, frozen=True):
    """The best guess at the host's pace before looking at the true step time."""

    pace: Pace
    is_measured: bool = False  # the recorder timed the host on this very step
    is_input_heavy: bool = False
    has_stacks: bool = False  # the profiler then slows plain Python too
    least: Pace = NO_WAITS  # what is left of the host's time without all that the profiler can have caused
    rare_share: float = 0  # of the host's long waits and work: the stalls that the usual step does not have


class Paces(Struct, frozen=True):
    likeliest: Pace
    fastest: Pace
    slowest: Pace


def prior_pace(timeline: Timeline, plan: Plan) -> Prior:
    recording = timeline.trace.header.recording
    dispatch_ms, data_ms, fixed_ms = (plan.host_ms(*parts) for parts in (DISPATCH_PARTS, [HostPart.DATA], FIXED_PARTS))
    long_work = plan.lasting.long_work
    usual = Prior(
        Pace(constants.USUAL_DISPATCH_SHARE),
        is_input_heavy=data_ms > constants.INPUT_HEAVY_SHARE * timeline.traced_step_ns / 1e6,
        has_stacks=bool(len(timeline.frames)),
        least=least_pace(plan.lasting),
        rare_share=min(share_of(max(long_work.mean_ms - long_work.usual_ms, 0), fixed_ms - data_ms), 1),
    )
    if recording is None or dispatch_ms <= 0:
        return usual
    data = statistics.fmean(recording.data_wait_ms) / data_ms if recording.data_wait_ms and data_ms > 0 else 1.0
    # The time to issue a step tells the cost of dispatch only if the host hardly waits, for the device or for data.
    is_measured = (
        bool(recording.host_issue_ms)
        and not plan.blocks.is_sync.any()
        and len(timeline.work) < constants.LAUNCH_QUEUE_SLOTS * timeline.steps
        and fixed_ms < dispatch_ms / 2
    )
    share = constants.USUAL_DISPATCH_SHARE
    if is_measured:
        share = (min(recording.host_issue_ms) - fixed_ms) / dispatch_ms
    elif recording.profiler_op_ns is not None:
        kinds = timeline.trace.events.kind
        cost_ns = ((kinds == Kind.OP) | (kinds == Kind.FRAME)).sum() * recording.profiler_op_ns
        if recording.profiler_launch_ns is not None:
            cost_ns += len(timeline.work) * recording.profiler_launch_ns
        # A tight loop understates the cost, so it only bounds the usual share from above.
        share = min(1 - timeline.per_step_ms(cost_ns) / dispatch_ms, share)
    pace = Pace(min(max(share, constants.FLOOR_DISPATCH_SHARE), 1.0), data)
    return structs.replace(usual, pace=pace, is_measured=is_measured)


def step_noise_ms(step_at: StepAtPace, step: StepTime) -> float:
    """How far the true step of another run of the same script may lie. Only the host's part of it varies much."""
    if not step.is_true:
        return 0.0
    hosts_part_ms = max(step.ms - step_at(NO_HOST), 0)
    between_runs_ms = max(
        constants.DEVICE_STEP_NOISE * step.ms, min(constants.HOST_STEP_NOISE * step.ms, hosts_part_ms / 2)
    )
    return between_runs_ms if step.noise_ms is None else min(max(between_runs_ms, step.noise_ms), step.ms / 2)


def fit_paces(step_at: StepAtPace, prior: Prior, step: StepTime, noise_ms: float) -> Paces:
    if not step.is_true:
        least = constants.LEAST_DISPATCH_SHARE
        quiet = least if prior.has_stacks else constants.LEAST_QUIET_SHARE
        fastest = Pace(least, max(quiet, prior.least.data), max(quiet, prior.least.rest))
        return Paces(likeliest=Pace(), fastest=fastest, slowest=Pace())
    # The recorder times whole steps of the same loop, so what it lacks of the trace's waits is really not there.
    pace = _likeliest_pace(step_at, prior, step.ms, prior.least if step.source == "given" else NO_WAITS)
    # A device-bound step says little of the host's pace, which is then as uncertain as it is between workloads.
    low = min(pace.dispatch, constants.LEAST_DISPATCH_SHARE)
    high = min(pace.dispatch + RANGE_DEVIATIONS * constants.PRIOR_SPREAD, 1.0)
    if prior.is_measured:
        low, high = (pace.dispatch * (1 + sign * constants.MEASURED_PACE_SPREAD) for sign in (-1, 1))
    shortest_ms, longest_ms = sorted((step_at(pace), step.ms))
    margin = max(constants.REPLAY_ERROR / 3, share_of(noise_ms, step.ms))
    return Paces(
        likeliest=pace,
        fastest=_solve(step_at, pace, "dispatch", low, pace.dispatch, shortest_ms * (1 - margin)),
        slowest=_solve(step_at, pace, "dispatch", pace.dispatch, high, longest_ms * (1 + margin)),
    )


def _likeliest_pace(step_at: StepAtPace, prior: Prior, true_ms: float, least: Pace) -> Pace:
    """Move from the prior only as far as the true step time demands. A device-bound step demands little."""
    target_ms, start = max(true_ms, step_at(NO_WAITS)), prior.pace
    if target_ms <= 0:
        return start
    if step_at(NO_HOST) > target_ms * (1 + constants.REPLAY_ERROR):
        start = _solve(step_at, start, "holdup", 0.0, 1.0, target_ms)
        # The traced run had pauses that the true step lacks. The host's go too, though the GPU's work may hide them.
        start = replace(start, rest=max(1 - prior.rare_share * (1 - start.holdup), least.rest))
    if prior.is_input_heavy:
        start = _solve(step_at, start, "data", least.data, constants.SLOWEST_LOADER_PACE, target_ms)
    exact = _solve(step_at, start, "dispatch", constants.FLOOR_DISPATCH_SHARE, 1.0, target_ms)

    def surprise(candidate: Pace) -> float:
        misfit = (step_at(candidate) / target_ms - 1) / constants.REPLAY_ERROR
        return misfit**2 + ((candidate.dispatch - start.dispatch) / constants.PRIOR_SPREAD) ** 2

    distance = exact.dispatch - start.dispatch
    between = (start.dispatch + distance * nth / (CANDIDATE_PACES - 1) for nth in range(CANDIDATE_PACES))
    pace = min((replace(start, dispatch=dispatch) for dispatch in between), key=surprise)
    # The least dispatch may still be too slow: then the long stretches were the profiler's too.
    knobs: tuple[Knob, ...] = ("rest", "data") if exact.dispatch == constants.FLOOR_DISPATCH_SHARE else ()
    for knob in knobs:
        if step_at(pace) > target_ms * (1 + 2 * constants.REPLAY_ERROR):
            pace = _solve(step_at, pace, knob, getattr(least, knob), getattr(pace, knob), target_ms)
    return pace


def _solve(step_at: StepAtPace, pace: Pace, knob: Knob, low: float, high: float, wanted_ms: float) -> Pace:
    """The pace, with `knob` between `low` and `high`, whose replay comes closest to `wanted_ms`."""

    def turned_to(value: float) -> Pace:
        return replace(pace, **{str(knob): value})

    if step_at(turned_to(high)) <= wanted_ms:
        return turned_to(high)
    if step_at(turned_to(low)) >= wanted_ms:
        return turned_to(low)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if step_at(turned_to(middle)) < wanted_ms else (low, middle)
    return turned_to((low + high) / 2)
