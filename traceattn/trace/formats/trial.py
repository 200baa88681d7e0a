"""What `try` tells the processes of one run, and what they tell it back."""

import msgspec

from traceattn.trace.formats.recording import ScriptCall

# In these first steps the script's models are looked for, and compiling falls. They end before the recorder, on its
# default schedule, times any.
WATCHED_STEPS = 5
DEFAULT_MINUTES = 30.0  # for all runs together


class RunConfig(msgspec.Struct, frozen=True, kw_only=True):
    # Draw other random numbers inside the model after the first loss, which shows how far dropout alone moves the rest.
    redraw: bool = False
    read_masks: bool = False  # of every SDPA call, which spoils the run's times
    heartbeat_folder: str  # where each process shows that it still takes steps


class Option(msgspec.Struct, frozen=True):
    """An option of the script's command line, as argparse knows it."""

    attribute: str  # of the parsed arguments
    flags: tuple[str, ...]
    sets: bool | None = None  # what a flag without a value stores; None for one that takes a value


class Fingerprint(msgspec.Struct, frozen=True, array_like=True):
    """Of a sample of one batch's values."""

    checksum: int  # of its shapes, whole numbers and texts
    # For each tensor of floats, whose last bits may vary: a weighted sum of the values, and that of their sizes.
    sums: tuple[tuple[float, float], ...]


class Epoch(msgspec.Struct, frozen=True):
    """One pass of the script over a DataLoader, as far as it went."""

    dataset: str  # its class
    first_step: int  # how many steps were over when its first batch was read
    steps: int  # from that one to the one in which its last was read
    batches: tuple[Fingerprint | None, ...]  # None for one that could not be read


class MaskedCall(msgspec.Struct, frozen=True):
    """One SDPA call of a model, such as that of its third layer, over all steps."""

    causal: int  # how often it hid exactly the future
    other: int  # how often it had another mask
    first_other_step: int | None = None  # from 1


class Observed(msgspec.Struct, frozen=True, kw_only=True):
    """None stands for a value that is not finite, which JSON cannot hold."""

    losses: tuple[float | None, ...] = ()  # one for each backward pass of the run
    loss_steps: tuple[int, ...] = ()  # for each of those, how many steps were over
    outputs: tuple[float | None, ...] = ()  # a sample of the model's first output, for scripts that do not train
    model_draws: bool = False  # random numbers, as dropout does
    epochs: tuple[Epoch, ...] = ()  # in the order in which they began
    masks: tuple[MaskedCall, ...] = ()  # if they were read
    steps: int = 0
    # From the model's first call to the end of the watched steps, which is where compiling falls.
    first_steps: int = 0
    first_steps_s: float | None = None
    calls: tuple[ScriptCall, ...] = ()  # with whole paths and stacks
    options: tuple[Option, ...] = ()
    files: tuple[str, ...] = ()  # the user's own modules, the main script first
    queued_share: float | None = None  # of the timed steps, in which the script waited for a free core
