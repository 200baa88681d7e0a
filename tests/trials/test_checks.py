"""When losses, batches and masks count as the baseline's, on figures that can be checked on paper."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from traceattn.trace.formats.trial import Epoch, Fingerprint, MaskedCall, Observed
from traceattn.trials.drift import judge_drift
from traceattn.trials.inputs import judge_batches, judge_masks


def losses(*values):
    return Observed(losses=values, model_draws=True)


# It ranges over a fifth of itself, which doubles the allowance for rounding.
BASE = losses(10.0, 9.0, 8.0)
LONG = [10.0, 9.0, 8.0, 9.0, 8.0] * 8


def long_with(changes):
    return losses(*(changes.get(place, value) for place, value in enumerate(LONG, 1)))


@pytest.mark.parametrize(
    ("rerun", "new", "precision", "check", "share", "tolerance"),
    [
        (BASE, losses(10.1, 9.0, 8.0), "bf16", "agree", 0.01, 0.04),
        (BASE, losses(10.1, 9.0, 8.0), "fp32", "differ", 0.01, 0.002),
        (BASE, losses(10.0, 9.0, None), "bf16", "differ", None, 0.04),
        (BASE, losses(10.0, 9.0, 8.0, None), "bf16", "differ", None, 0.04),
        (None, losses(10.0, 9.04), "tf32", "agree", 0.004, 0.01),
        # Dropout alone moves the rerun by 1%, so other dropout may move a fix by 4%.
        (losses(10.0, 9.1, 7.9), losses(9.8, 9.0, 8.0), "fp32", "agree", 0.02, 0.042),
        # But this fix began with the baseline's very loss, so it had the same dropout.
        (losses(10.0, 9.1, 7.9), losses(10.0, 9.0, 7.8), "fp32", "differ", 0.02, 0.002),
        # A script that does not repeat itself could hide anything.
        (losses(8.0, 9.0, 8.0), losses(7.0, 9.0, 8.0), "fp32", "unknown", 0.3, 0.802),
        (BASE, Observed(), "fp32", "unknown", None, None),
    ],
)
def test_drift_is_held_to_the_precision_and_the_rerun(rerun, new, precision, check, share, tolerance):
    drift = judge_drift(BASE, rerun, new, {precision})
    assert (drift.check, drift.share, drift.tolerance) == (check, pytest.approx(share), pytest.approx(tolerance))


def test_runs_may_part_as_they_learn_but_one_that_learns_nothing_differs():
    base = losses(10.0, 7.0, 5.0)
    assert judge_drift(base, base, losses(10.0, 7.1, 5.5), {"bf16"}).check == "agree"
    assert judge_drift(base, base, losses(10.0, 10.0, 10.0), {"bf16"}).check == "differ"


@pytest.mark.parametrize("value", [8.1, None])
def test_the_last_loss_counts(value):
    drift = judge_drift(long_with({}), long_with({}), long_with({40: value}), {"fp32"})
    assert (drift.check, drift.at) == ("differ", 40)


def test_a_late_spike_and_late_scatter_excuse_nothing_before_them():
    base, rerun, new = long_with({30: 1000.0}), long_with({30: 990.0}), long_with({6: 10.1, 30: 1000.0})
    assert judge_drift(base, rerun, new, {"fp32"}).at == 6


def test_rounding_that_grows_by_degrees_is_neither_a_fault_nor_agreement():
    growing = {36: 10.001, 37: 9.005, 38: 8.025, 39: 9.1}
    drift = judge_drift(long_with({}), long_with({}), long_with(growing), {"fp32"})
    assert (drift.check, drift.cause, drift.at) == ("unknown", "gradual", 38)
    assert judge_drift(long_with({}), long_with({}), long_with(growing | {40: 8.5}), {"fp32"}).check == "differ"


@pytest.mark.parametrize(
    ("new", "on_gpu", "check"),
    [
        (losses(10.001, 9.0, 8.0), False, "differ"),
        (losses(10.001, 9.0, 8.0), True, "differ"),
        (losses(10.0, 9.001, 8.0), False, "differ"),
        (losses(10.0, 9.001, 8.0), True, "agree"),  # The rerun's dropout hides whether this GPU repeats its sums.
        (BASE, False, "agree"),
    ],
)
def test_an_exact_fix_is_excused_neither_by_rounding_nor_by_dropout(new, on_gpu, check):
    assert judge_drift(BASE, losses(10.0, 9.1, 7.9), new, (), keeps_dropout=True, on_gpu=on_gpu).check == check


@pytest.mark.parametrize(
    ("base", "new", "cause"),
    [
        (losses(3.91, 3.92, 3.90), losses(3.92, 3.90, 3.91), "flat"),
        (losses(3.91, 3.92, 3.90), losses(3.911, 3.921, 3.899), None),
        (losses(1.0, 1.0, 1.0), losses(1.0, 1.0, 1.0), "flat"),
        (losses(0.0, 0.0), losses(0.0, 0.0), "no-losses"),
        (losses(2.0, 1.0, None), losses(2.0, 1.0, None), "baseline-not-finite"),
    ],
)
def test_a_loss_that_could_show_no_difference_does_not_agree(base, new, cause):
    drift = judge_drift(base, base, new, {"bf16"})
    assert (drift.check, drift.cause) == ("unknown" if cause else "agree", cause)


@given(st.lists(st.floats(-1e6, 1e6) | st.none(), max_size=8))
def test_equal_losses_never_differ(values):
    assert judge_drift(losses(*values), losses(*values), losses(*values), ()).check != "differ"


def reads(*epochs, evaluations=0):
    """An epoch is a text with a letter for each batch."""
    found, step = [Epoch("Texts", 0, 1, (Fingerprint(0, ()),))] * evaluations, 0
    for letters in epochs:
        found.append(Epoch("Texts", step, len(letters), tuple(Fingerprint(ord(one), ()) for one in letters)))
        step += len(letters)
    return Observed(epochs=tuple(found))


@pytest.mark.parametrize(
    ("base", "new", "check", "note"),
    [
        (reads("abc", "de"), reads("abc", "def"), "agree", ""),
        (reads("abc", "de"), reads("abc", "ab"), "differ", "batch 1 of epoch 2 on, and only 3 of 5 are distinct"),
        (reads("abc", "de"), reads("ab", "de"), "differ", "batch 3 of epoch 1"),
        (reads("abc"), reads("acb"), "differ", "batch 2 of epoch 1"),
        (reads("abc"), reads("abc", "de"), "unknown", "no epoch ended"),
        (reads("abc", evaluations=2), reads("abc", evaluations=2), "unknown", "no epoch ended"),
        (reads(), reads(), "unknown", "nothing that could be compared"),
    ],
)
def test_batches(base, new, check, note):
    batches = judge_batches(base, base, new)
    assert batches.check == check and note in batches.note


def test_two_loaders_side_by_side_are_no_border():
    both = Observed(epochs=reads("abc").epochs * 2)
    assert judge_batches(both, both, both).check == "unknown"


@pytest.mark.parametrize(
    ("ranks", "check"),
    [
        ([[MaskedCall(9, 0)], [MaskedCall(9, 0)]], "agree"),
        ([[MaskedCall(9, 0)], [MaskedCall(8, 1, 4)]], "differ"),
        ([[MaskedCall(9, 0)], [MaskedCall(0, 9, 1)]], "differ"),
        ([[]], "unknown"),
    ],
)
def test_the_masks_of_every_rank_count(ranks, check):
    assert judge_masks([Observed(masks=tuple(calls)) for calls in ranks]).check == check


def test_a_fingerprint_tells_batches_apart_but_not_their_last_bits_or_containers():
    torch = pytest.importorskip("torch")
    from traceattn.recorder.trial.batches import fingerprint

    def is_same(one, other):
        base, new = (Observed(epochs=(Epoch("", 0, 1, (fingerprint(batch),)),)) for batch in (one, other))
        return judge_batches(base, None, new).check != "differ"

    images = torch.randn(64, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    tokens = torch.zeros(512, 512, dtype=torch.long)
    assert is_same((images, tokens), [images * (1 + 2e-7), tokens])
    assert is_same(images, images.contiguous(memory_format=torch.channels_last))
    assert not is_same(images, images.flip(0))
    assert not is_same(images.bfloat16(), images.flip(0).bfloat16())
    assert not is_same(tokens, tokens.index_fill(1, torch.arange(100, 120), 7))
    assert not is_same(collections.UserDict(text=["a", "b"]), collections.UserDict(text=["a", "c"]))
    assert is_same(np.array([np.nan, 1.0]), np.array([np.nan, 1.0]))
    assert fingerprint([None, torch.eye(2).to_sparse(), torch.empty(2, device="meta")]) is None
    assert fingerprint([torch.empty(0), torch.tensor(1.0), torch.ones(2, requires_grad=True)])
