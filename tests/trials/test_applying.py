"""Each fix on a real, tiny training loop: what it changes, and what it leaves alone."""

import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

import traceattn
from traceattn.api.report import study_of
from traceattn.trace.formats.trial import Observed
from traceattn.trials.inputs import judge_masks
from traceattn.trials.records import TrialRow

pytest.importorskip("torch")

AUTOCAST = 'with torch.autocast("cpu", dtype=torch.bfloat16):'
TAKE_EFFECT = {
    "plain:bf16": AUTOCAST,
    "plain:channels-last": "convert_conv2d_weight_memory_format(model, torch.channels_last)",
    "plain:is-causal+compile+fused-optimizer+bf16": "model.compile()",
    "torch-layer:is-causal": "is_causal=True",
    "dropout:no-recompute": "x = self.attend(x, mask)",
    "recompute:no-recompute+compile": "model.compile()",
    "reentrant:no-recompute": "x = self.attend(x, mask)",
    "packed:no-recompute": "model.config.get_text_config().use_cache = False",
    "scaler:fused-optimizer": "lr=0.01, fused=True)",
    "loader:no-data-wait": "shuffle=True, num_workers=",
    "stream:no-data-wait": "num_workers=1)",  # More would repeat its data.
    "stages:no-data-wait": "DataLoader(data, 2, num_workers=",
    "shuffled-stream:no-data-wait": "num_workers=1)",
    "momentum:fused-optimizer": "fused=True",
    "sequential:compile": "cross_entropy(compiled_model(images), labels)",
    "evaluation:bf16": AUTOCAST,
    "autocast-off:bf16": AUTOCAST,
    "inference:bf16": AUTOCAST,
    "multihead:sdpa": "self.attention(x, x, x, need_weights=False)",
    "eager-llama:sdpa": 'attn_implementation="sdpa"',
}
NOT_APPLICABLE = {
    "window:is-causal": "no fused call is given a mask that may be causal",
    "two-masks:is-causal": "no line of the script passes only causal masks",
    "rmsprop:fused-optimizer": "no step of Adam, AdamW or SGD",
    "scaled-momentum:fused-optimizer": "GradScaler",
    "compiled:compile": "compiled already",
    "bare:bf16": "did not see where the model is called",
    "plain:sdpa": "by hand",
    "plain:tf32": "NVIDIA GPU",
    "plain:cudnn": "cuDNN",
    "plain:contiguous-mask": "math backend",
    "plain:no-recompute": "nothing is recomputed",
    "plain:no-data-wait": "no DataLoader",
}
OTHER_BATCHES = {
    "own-generator:no-data-wait": "from batch 2 of epoch 1 on, and only",
    "unseeded-generator:no-data-wait": "are distinct",
    "resuming:no-data-wait": "from batch 1 of epoch 2 on",
}
MASKS = {
    "plain:masks": ("agree", "was causal"),
    "torch-layer:masks": ("agree", "was causal"),
    "two-masks:masks": ("agree", "other calls have other masks"),
    "window:masks": ("differ", "not all causal"),
    "late-padding:masks": ("differ", "first in step 8"),
    "compiled-late-padding:masks": ("differ", "first in step 8"),
}
OTHERS = [
    *("plain:rerun", "dropout:rerun", "fused:fused-optimizer+channels-last", "late-padding:is-causal"),
    *("compiled-step:baseline", "packed-with-cache:no-recompute"),
]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    names = dict.fromkeys([*TAKE_EFFECT, *NOT_APPLICABLE, *OTHER_BATCHES, *OTHERS, *MASKS])
    driver = Path(__file__).with_name("scene_trials.py")
    return folder, subprocess.run([sys.executable, driver, folder, *names], capture_output=True, text=True).stderr


def stored(scenes, path, kind):
    folder, errors = scenes
    assert (folder / path).exists(), errors
    return msgspec.json.decode((folder / path).read_bytes(), type=kind)


def row_of(scenes, name):
    return stored(scenes, f"{name.replace(':', '/')}.row", TrialRow)


def observed(scenes, name):
    return stored(scenes, f"{name.replace(':', '/')}/observed.txt", Observed)


@pytest.mark.parametrize(("name", "line"), TAKE_EFFECT.items())
def test_the_patch_shows_in_the_trace_and_keeps_the_losses(scenes, name, line):
    row = row_of(scenes, name)
    assert (row.status, row.loss_check) == ("same", "agree"), row.reason
    assert "no effect" not in str(row.reason) and "left out" not in str(row.reason)
    assert line in "\n".join(row.lines)
    if "bf16" in name:
        assert 0 < row.loss_drift < 0.02
    else:
        assert row.loss_drift < 1e-4


@pytest.mark.parametrize(("name", "reason"), NOT_APPLICABLE.items())
def test_a_fix_that_has_no_patch_says_why_and_has_no_figures(scenes, name, reason):
    row = row_of(scenes, name)
    assert (row.status, row.step_ms, row.patch) == ("not-applicable", None, None)
    assert reason in row.reason


def test_a_rerun_differs_only_by_its_dropout(scenes):
    assert observed(scenes, "plain:rerun").losses == observed(scenes, "plain:baseline").losses
    base, rerun = observed(scenes, "dropout:baseline"), observed(scenes, "dropout:rerun")
    assert base.losses[0] == rerun.losses[0] and base.losses[1] != rerun.losses[1]
    assert base.model_draws and not observed(scenes, "plain:baseline").model_draws


@pytest.mark.parametrize(("name", "reason"), OTHER_BATCHES.items())
def test_workers_that_deliver_other_batches_never_win(scenes, name, reason):
    row = row_of(scenes, name)
    assert (row.status, row.batch_check) == ("changes-loss", "differ")
    assert reason in row.reason


def test_batches_agree_only_once_they_were_seen_across_an_epochs_border(scenes):
    stages, stream = row_of(scenes, "stages:no-data-wait"), row_of(scenes, "stream:no-data-wait")
    assert (stages.batch_check, stages.loss_drift) == ("agree", 0)
    assert "persistent_workers" not in stages.lines[0]
    assert stream.batch_check == "unknown" and "no epoch ended" in stream.reason


def test_a_recording_notes_an_iterable_dataset(scenes):
    def noted(scene):
        report = traceattn.load(scenes[0] / scene / "baseline/rank0.json.gz")
        return study_of(report).timeline.trace.header.recording.iterable_dataset

    assert [noted(scene) for scene in ("stream", "loader", "plain")] == [True, False, None]


@pytest.mark.parametrize(("name", "expected"), MASKS.items())
def test_every_mask_is_read(scenes, name, expected):
    masks = judge_masks([observed(scenes, name)])
    assert masks.check == expected[0] and expected[1] in masks.note


def test_a_wrong_loss_in_a_timed_step_counts(scenes):
    row = row_of(scenes, "late-padding:is-causal")
    assert row.status == "changes-loss" and "from loss 8 on" in row.reason


def test_losses_that_move_by_less_than_bf16_could_still_count_against_an_exact_fix(scenes):
    """This script asks for the cache itself, and its packed documents then attend to each other."""
    mixed = row_of(scenes, "packed-with-cache:no-recompute")
    assert mixed.status == "changes-loss" and mixed.loss_drift < 0.02


def test_losses_are_unscaled_and_one_to_a_step(scenes):
    assert observed(scenes, "scaler:baseline").losses == pytest.approx(observed(scenes, "plain:baseline").losses)
    seen = observed(scenes, "reentrant:baseline")
    assert len(seen.losses) == seen.steps == 19


def test_losses_are_seen_inside_a_compiled_step(scenes):
    seen = observed(scenes, "compiled-step:baseline")
    assert len(seen.losses) == seen.steps


def test_a_part_of_a_combination_that_does_not_apply_is_named_and_left_out(scenes):
    row = row_of(scenes, "fused:fused-optimizer+channels-last")
    assert (row.fix, len(row.lines)) == ("channels-last", 1)
    assert "fused-optimizer is left out, as the optimizer is fused already" in row.reason


def test_a_recording_says_where_things_were_built_but_names_no_folder(scenes):
    report = traceattn.load(scenes[0] / "loader/baseline/rank0.json.gz")
    recording = study_of(report).timeline.trace.header.recording
    calls = {call.kind: call for call in recording.calls}
    assert {"model", "optimizer", "loader", "forward", "backward", "sdpa"} <= calls.keys()
    assert (calls["optimizer"].name, calls["loader"].values["num_workers"]) == ("AdamW", 0)
    assert {place.file for call in recording.calls for place in call.stack} == {"scenes.py"}
    assert recording.settings["anomaly_detection"] is False
