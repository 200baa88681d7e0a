"""The moments at which a fix can act on a script."""

from torch.nn import Module

from traceattn.recorder.trial.models import Call


class Application:
    """It is made right after torch is imported, before the script goes on, and lasts as long as the process."""

    needs_model = False  # It can do nothing unless `adopt` is called.
    trains = False  # The script has made an optimizer.
    may_wait = True  # No step is being timed yet, so it may wait for the device.
    line: str | None = None  # the code for what it has done, where that depends on the script
    obstacle: str | None = None  # what to say if the trace shows no effect
    needs_edit = False  # That obstacle is one that an edit of the script would get past.

    def adopt(self, model: Module, call: Call) -> Call:
        """Runs before a model's first call. Returns what to call in its place."""
        return call

    def before_backward(self) -> None:
        """Runs before each backward pass."""

    def on_step(self) -> None:
        """Runs after each step, the timed ones too, so it must cost next to nothing."""
