"""How many steps each phase of a recording gets."""

from dataclasses import dataclass, replace

from traceattn.recorder.options import HOST_ISSUE_STEPS, LEAD_IN_STEPS, PROBE_STEPS, Options

_ALL = 1 << 30
# A short script's steps are handed out in this order, each phase up to the number given. First comes a trace, then a
# true step time, then whatever makes the two more exact.
_PRIORITIES = (
    ("active", 1), ("timed", 1), ("warmup", 1), ("probe", _ALL), ("timed", 2), ("active", 2), ("skip", 1),
    ("timed", 3), ("host", 2), ("skip", 2), ("active", 3), ("timed", 5), ("host", 4), ("skip", 3), ("timed", 10),
    ("warmup", 2), ("host", _ALL), ("skip", 5), ("timed", _ALL), ("active", _ALL), ("warmup", _ALL), ("skip", _ALL),
    ("wait", _ALL), ("repeat", _ALL),
)  # fmt: skip
FEWEST_STEPS = 1


@dataclass(frozen=True)
class Schedule:
    skip: int = 0
    timed: int = 0
    host: int = 0
    probe: int = 0
    wait: int = 0
    warmup: int = 0
    active: int = 0
    repeat: int = 1
    is_tight: bool = False  # there are no steps beyond these, so nothing can be prolonged or repeated

    @staticmethod
    def of(options: Options, steps_left: int | None = None) -> "Schedule":
        """As `options` ask, or the best that fits if the loop is known to have only `steps_left`."""
        wanted = Schedule(
            skip=options.skip,
            timed=options.timed,
            host=HOST_ISSUE_STEPS if options.timed else 0,
            probe=PROBE_STEPS,
            wait=options.wait,
            warmup=options.warmup,
            active=options.active,
            repeat=options.repeat,
        )
        return wanted if steps_left is None else _fitted(wanted, steps_left)

    @property
    def total_steps(self) -> int:
        """If none has to be repeated."""
        timing = LEAD_IN_STEPS + self.timed if self.timed else 0
        return self.skip + timing + self.host + self.probe + self.repeat * (self.wait + self.warmup + self.active)


def _fitted(wanted: Schedule, steps: int) -> Schedule:
    given = Schedule(is_tight=True)
    for phase, most in _PRIORITIES:
        for count in range(getattr(given, phase) + 1, min(most, getattr(wanted, phase)) + 1):
            more = replace(given, **{phase: count})  # type: ignore[arg-type]
            if more.total_steps > steps:
                break
            given = more
    # Steps to spare come first, where they give the script the most time to settle.
    return replace(given, skip=given.skip + steps - given.total_steps)


def too_few_steps(options: Options, ran: int, steps_before: int = 0) -> str:
    """Why a loop that ended after `ran` steps left no trace. It had run `steps_before` when the recording began."""
    planned = options.total_steps + steps_before
    settling = ", and more while they are still settling" if ran >= planned else ""
    ended = f"Nothing was recorded: the loop ended after {ran} {'step' if ran == 1 else 'steps'}"
    fewer = Options(skip=1, timed=3, warmup=1, active=1)
    if ran < fewer.total_steps + steps_before:
        fewer = Options(skip=0, timed=0, warmup=0, active=1)
    names = ("skip", "timed", "warmup", "active")
    flags = " ".join(f"--{name} {getattr(fewer, name)}" for name in names)
    return (
        f"{ended}, and this recording takes {planned}{settling}. Run more steps, or take fewer: {flags} "
        f"(skip={fewer.skip}, timed={fewer.timed}, ...) takes {fewer.total_steps + steps_before}."
    )
