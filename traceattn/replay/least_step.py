"""How short a step can be without the profiler, given the waits that the profiler cannot have caused."""

from dataclasses import replace

from traceattn.budget.lasting import Lasting
from traceattn.replay.constants import LEAST_QUIET_SHARE, REPLAY_ERROR
from traceattn.replay.costs import NO_WAITS, Pace
from traceattn.replay.plan import Plan
from traceattn.replay.scenarios import UNCHANGED
from traceattn.replay.simulation import simulate
from traceattn.replay.unseen_ranks import without_collectives
from traceattn.results.units import share_of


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
    return simulate(plan, without_collectives(UNCHANGED), pace)
