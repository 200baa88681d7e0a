"""The fixes that remove waiting. The replay knows each as a switch, and `findings.waiting` says when they apply."""

from traceattn.explain.fixes.unit import Fix

GRAPHS = Fix(
    "graphs",
    "launch-overhead",
    "Replay the step from a CUDA graph",
    ('model.compile(mode="reduce-overhead")',),
    cost="fixed shapes, and some memory",
)
NO_SYNC = Fix(
    "no-sync",
    "host-sync",
    "Remove every sync from the step",
    ("total += loss.detach()  # and call .item() only when you log",),
    needs_edit=True,
)
NO_DATA_WAIT = Fix(
    "no-data-wait",
    "data-wait",
    "Let the loader keep up",
    # No persistent_workers: such workers never see what the loop changes in the dataset between epochs.
    ("DataLoader(..., num_workers=8, pin_memory=True)  # an iterable dataset must shard by worker",),
    cost="CPU cores and host memory",
)
