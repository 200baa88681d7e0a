"""Each fix on a real, tiny training loop: what it changes, and what it leaves alone."""

import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

import traceattn
from traceattn.api.report import study_of
from traceattn.api.result import summary_of
from traceattn.trace.formats.trial import Observed
from traceattn.trials.effects import EFFECTS, why_ruled_out
from traceattn.trials.inputs import judge_masks
from traceattn.trials.judging import Run, judge
from traceattn.trials.planning import Candidate
from traceattn.trials.signs import read_signs

pytest.importorskip("torch")

TAKE_EFFECT = [
    "plain:bf16",
    "plain:channels-last",
    "plain:is-causal+compile+fused-optimizer+bf16",
    "two-masks:is-causal",
    "torch-layer:is-causal",
    "compiled:is-causal",
    "dropout:no-recompute",
    "recompute:no-recompute+compile",
    "reentrant:no-recompute",
    "scaler:fused-optimizer",
    "loader:no-data-wait",
    "stream:no-data-wait",
    "stages:no-data-wait",
    "shuffled-stream:no-data-wait",
    "momentum:fused-optimizer",
    "sequential:compile",
    "evaluation:bf16",
    "autocast-off:bf16",
    "inference:bf16",
]
TAKE_NO_EFFECT = {
    "window:is-causal": "not all causal",
    "rmsprop:fused-optimizer": "only torch's Adam, AdamW and SGD",
    "compiled:compile": "compiles its model already",
    "compiled-step:bf16": "no model was found",
    "bare:bf16": "no model was found",
    "plain:sdpa": "needs an edit",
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
    *("scaled-momentum:baseline", "packed:no-recompute", "packed-with-cache:no-recompute"),
]


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    names = [*TAKE_EFFECT, *TAKE_NO_EFFECT, *OTHER_BATCHES, *OTHERS]
    names += dict.fromkeys(f"{name.split(':')[0]}:baseline" for name in names)
    names = list(dict.fromkeys([*names, *MASKS]))
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("scenes.py"), folder, *names], capture_output=True, text=True
    )

    def read(name):
        own = folder.joinpath(*name.split(":"))
        assert (own / "observed.txt").exists(), done.stderr
        report = traceattn.load(own / "rank0.json.gz")
        observed = msgspec.json.decode((own / "observed.txt").read_text(), type=Observed)
        return Run(summary_of(report), read_signs(study_of(report), summary_of(report)), observed, str(own))

    return read


def row_of(run_of, name):
    scene, fixes = name.split(":")
    return judge(Candidate(tuple(fixes.split("+")), None, (), None), run_of(f"{scene}:baseline"), None, run_of(name))


@pytest.mark.parametrize("name", TAKE_EFFECT)
def test_the_fix_shows_in_the_trace_and_keeps_the_losses(run_of, name):
    row = row_of(run_of, name)
    assert row.status in ("faster", "same", "slower")
    assert row.loss_check == "agree"
    assert "no effect" not in str(row.reason)
    if "bf16" in name:
        assert 0 < row.loss_drift < 0.02
    else:
        assert row.loss_drift < 1e-4
    scene, fixes = name.split(":")
    assert not any(why_ruled_out(fix, run_of(f"{scene}:baseline").signs) for fix in fixes.split("+"))


@pytest.mark.parametrize(("name", "reason"), TAKE_NO_EFFECT.items())
def test_a_fix_that_changed_nothing_says_why_and_has_no_figures(run_of, name, reason):
    row = row_of(run_of, name)
    assert (row.status, row.step_ms, row.speedup) == ("not-applicable", None, None)
    assert reason in row.reason


def test_only_the_causal_one_of_two_masks_goes(run_of):
    calls = run_of("two-masks:is-causal").signs.attention
    assert sorted((call.shape.masked, call.shape.causal) for call in calls) == [(False, True), (True, False)]


def test_a_rerun_differs_only_by_its_dropout(run_of):
    assert run_of("plain:rerun").observed.losses == run_of("plain:baseline").observed.losses
    base, rerun = run_of("dropout:baseline").observed, run_of("dropout:rerun").observed
    assert base.losses[0] == rerun.losses[0] and base.losses[1] != rerun.losses[1]
    assert base.model_draws and not run_of("plain:baseline").observed.model_draws


@pytest.mark.parametrize(("name", "reason"), OTHER_BATCHES.items())
def test_workers_that_deliver_other_batches_never_win(run_of, name, reason):
    row = row_of(run_of, name)
    assert (row.status, row.batch_check) == ("changes-loss", "differ")
    assert reason in row.reason


def test_batches_agree_only_once_they_were_seen_across_an_epochs_border(run_of):
    stages, stream = row_of(run_of, "stages:no-data-wait"), row_of(run_of, "stream:no-data-wait")
    assert (stages.batch_check, stages.loss_drift) == ("agree", 0)
    assert "persistent_workers" not in stages.lines[0]
    assert stream.batch_check == "unknown" and "no epoch ended" in stream.reason


def test_a_recording_notes_an_iterable_dataset(run_of):
    def noted(scene):
        report = traceattn.load(Path(run_of(f"{scene}:baseline").trace, "rank0.json.gz"))
        return study_of(report).timeline.trace.header.recording.iterable_dataset

    assert [noted(scene) for scene in ("stream", "loader", "plain")] == [True, False, None]


@pytest.mark.parametrize(("name", "expected"), MASKS.items())
def test_every_mask_is_read(run_of, name, expected):
    masks = judge_masks([run_of(name).observed])
    assert masks.check == expected[0] and expected[1] in masks.note


def test_a_wrong_loss_in_a_timed_step_counts(run_of):
    row = row_of(run_of, "late-padding:is-causal")
    assert row.status == "changes-loss" and "from loss 8 on" in row.reason


def test_packed_documents_stay_apart_without_checkpointing(run_of):
    pytest.importorskip("transformers")
    row = row_of(run_of, "packed:no-recompute")
    assert (row.loss_check, row.loss_drift) == ("agree", 0)
    assert row.lines[0].endswith("use_cache = False")
    # This script asks for the cache itself. The losses then move by less than bf16 could move them.
    mixed = row_of(run_of, "packed-with-cache:no-recompute")
    assert mixed.status == "changes-loss" and mixed.loss_drift < 0.02


def test_sgd_with_momentum_is_not_fused_under_a_scaler(run_of):
    harm = EFFECTS["fused-optimizer"].harm
    assert "GradScaler" in harm(run_of("scaled-momentum:baseline").signs)
    assert not harm(run_of("momentum:baseline").signs) and not harm(run_of("scaler:baseline").signs)
    report = traceattn.load(Path(run_of("scaled-momentum:baseline").trace, "rank0.json.gz"))
    assert "GradScaler" in report.what_if("fused-optimizer").note


def test_a_model_is_compiled_in_place_unless_torch_would_ignore_that(run_of):
    assert "model.compile()" in row_of(run_of, "recompute:no-recompute+compile").lines
    assert row_of(run_of, "sequential:compile").lines[0].startswith("compiled = torch.compile(model)")


def test_losses_are_unscaled_and_one_to_a_step(run_of):
    assert run_of("scaler:baseline").observed.losses == pytest.approx(run_of("plain:baseline").observed.losses)
    observed = run_of("reentrant:baseline").observed
    assert len(observed.losses) == observed.steps == 19


def test_losses_are_seen_inside_a_compiled_step(run_of):
    observed = run_of("compiled-step:baseline").observed
    assert len(observed.losses) == observed.steps


def test_a_part_of_a_combination_that_took_no_effect_is_named_and_has_no_line(run_of):
    row = row_of(run_of, "fused:fused-optimizer+channels-last")
    assert row.reason.startswith("fused-optimizer took no effect here: the optimizer is fused already")
    assert row.lines == ("model.to(memory_format=torch.channels_last)",)
    assert "already" in why_ruled_out("fused-optimizer", run_of("fused:baseline").signs)


def test_a_stream_gets_one_worker_as_more_would_repeat_its_data(run_of):
    assert "num_workers=1" in row_of(run_of, "stream:no-data-wait").lines[0]


def test_the_lines_are_those_of_the_change_that_was_measured(run_of):
    assert row_of(run_of, "plain:bf16").lines == ('with torch.autocast("cpu", torch.bfloat16): loss = ...',)


@pytest.mark.parametrize(
    ("fix", "reason"),
    [
        ("tf32", "CUDA GPU"),
        ("cudnn", "CUDA GPU"),
        ("sdpa", "by hand"),
        ("contiguous-mask", "math backend"),
        ("no-recompute", "recomputes nothing"),
        ("no-data-wait", "no torch DataLoader"),
    ],
)
def test_the_baseline_rules_out_what_cannot_apply(run_of, fix, reason):
    assert reason in why_ruled_out(fix, run_of("plain:baseline").signs)


def test_the_line_names_every_optimizer_that_was_fused(monkeypatch):
    import torch

    from traceattn.recorder.trial.fixes.fused_optimizer import FusedOptimizer

    for optimizer in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        monkeypatch.setattr(optimizer, "__init__", optimizer.__init__)  # so that it is put back
    fix = FusedOptimizer()
    for optimizer in (torch.optim.AdamW, torch.optim.SGD):
        optimizer([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    assert fix.line == "optimizer = AdamW(..., fused=True)  # and likewise SGD"
