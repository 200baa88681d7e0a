"""The rules for plans and verdicts, on figures that can be checked on paper, and on real GPU traces."""

import dataclasses
import json

import msgspec
import pytest

from traceattn.api.report import study_of
from traceattn.api.result import summary_of
from traceattn.api.trial import Trial
from traceattn.causes.registry import FIXES
from traceattn.trace.formats.trial import Applied, Epoch, Fingerprint, Observed
from traceattn.trials.effects import EFFECTS, why_ruled_out
from traceattn.trials.judging import Run, judge, unmeasured_row
from traceattn.trials.planning import Candidate, Planner, parse_fixes
from traceattn.trials.records import TrialRow, TrialSummary
from traceattn.trials.signs import read_signs
from traceattn.trials.summarising import summarise_trials


def losses(*values):
    return Observed(losses=values)


USUAL = losses(10.0, 9.0, 8.0)
BASE, NEW = "vit_b512_flash", "vit_b512_cudnn"


def test_commas_part_trials_and_plus_signs_join_fixes():
    assert parse_fixes(["bf16, compile", "bf16+cudnn,cudnn+bf16"]) == [("bf16",), ("compile",), ("bf16", "cudnn")]


def test_every_fix_that_needs_no_edit_can_be_applied_and_checked():
    pytest.importorskip("torch")
    from traceattn.recorder.trial.fixes import APPLICATIONS

    assert set(APPLICATIONS) == set(EFFECTS) == {name for name, fix in FIXES.items() if not fix.needs_edit}


@pytest.fixture(scope="module")
def gpu_run(loaded):
    def read(name, observed=USUAL):
        report = loaded(name)
        return Run(summary_of(report), read_signs(study_of(report), summary_of(report)), observed, f"trials/{name}")

    return read


def alone(fix, predicted_ms=None):
    return Candidate((fix,), predicted_ms, FIXES[fix].lines, None)


@pytest.fixture(scope="module")
def planner(loaded, gpu_run):
    base = gpu_run(BASE)
    return Planner(base.summary, base.signs, loaded(BASE).what_if)


def test_the_plan_is_the_advice_with_the_best_prediction_first(planner, loaded):
    candidates = planner.candidates(None)
    assert {one.name for one in candidates} == {one.fix for one in loaded(BASE).findings if one.kind == "advice"} - {
        None
    }
    predicted_ms = [one.predicted_ms for one in candidates if one.predicted_ms]
    assert predicted_ms and predicted_ms == sorted(predicted_ms)


def test_only_winners_are_combined_and_of_two_that_do_one_job_the_faster(planner):
    steps_ms = {"tf32": 60, "bf16": 40, "compile": 70, "graphs": 80, "channels-last": 90}
    rows = [TrialRow(fix=fix, status="faster", step_ms=step_ms) for fix, step_ms in steps_ms.items()]
    rows += [TrialRow(fix="sdpa", status="changes-loss", step_ms=1), TrialRow(fix="flash", status="same", step_ms=99)]
    assert planner.combination(rows).name == "bf16+compile+channels-last"
    assert planner.combination(rows[:2]) is None


@pytest.mark.parametrize("fixes", [("is-causal",), ("is-causal", "compile")])
def test_masks_that_hide_padding_after_the_first_steps_rule_out_is_causal(gpu_run, loaded, fixes):
    base = gpu_run(BASE)
    signs = dataclasses.replace(base.signs, mask_kinds=frozenset({"padding"}))
    (candidate,) = Planner(base.summary, signs, loaded(BASE).what_if).candidates([fixes])
    assert "not all causal" in candidate.obstacle


@pytest.mark.parametrize("fixes", [("fused-optimizer",), ("compile", "fused-optimizer")])
def test_momentum_under_a_scaler_rules_out_the_fused_optimizer(gpu_run, loaded, fixes):
    base = gpu_run(BASE)
    signs = dataclasses.replace(base.signs, has_scaled_momentum=True)
    (candidate,) = Planner(base.summary, signs, loaded(BASE).what_if).candidates([fixes])
    assert "GradScaler" in candidate.obstacle


def test_other_batches_on_any_rank_never_win_even_if_the_losses_agree(gpu_run):
    def run(name, *checksums):
        first, second = (
            Observed(
                losses=USUAL.losses,
                epochs=(Epoch("Texts", 0, 2, (Fingerprint(0, ()), Fingerprint(checksum, ()))),),
                applied={"no-data-wait": Applied("DataLoader(..., num_workers=4)")},
            )
            for checksum in checksums
        )
        signs = dataclasses.replace(gpu_run(name).signs, uses_loader_workers=name == NEW)
        return dataclasses.replace(gpu_run(name, first), signs=signs, other_ranks=(second,))

    base = run(BASE, 1, 2)
    row = judge(alone("no-data-wait"), base, base, run(NEW, 1, 3))
    assert (row.status, row.loss_check, row.batch_check) == ("changes-loss", "agree", "differ")
    row = judge(alone("no-data-wait"), base, base, run(NEW, 1, 2))
    verdict = summarise_trials("train.py", base, base, None, [row], [], None, 3).verdict
    assert row.status == "faster" and "not compared across an epoch's border" in verdict


def test_a_trial_that_the_first_release_saved_keeps_every_key(root):
    stored = json.loads((root / "tests/formats/trial_v1_sgd.json").read_text())
    result = Trial(msgspec.convert(stored, TrialSummary))
    saved_again = json.loads(result.render("json"))
    for row in saved_again["trials"]:
        assert row.pop("batch_check") is None
    assert saved_again == stored


def test_a_backend_counts_only_if_its_kernels_ran(gpu_run):
    base, new = gpu_run(BASE), gpu_run(NEW)
    assert judge(alone("cudnn"), base, base, new).status == "faster"
    assert judge(alone("flash"), base, base, new).status == "not-applicable"
    assert why_ruled_out("cudnn", new.signs) == "SDPA runs on cuDNN already"


def test_a_fix_that_changes_the_loss_never_wins(gpu_run):
    base = gpu_run(BASE)
    row = judge(alone("cudnn"), base, base, gpu_run(NEW, losses(12.0, 12.0, 12.0)))
    result = summarise_trials("train.py", base, base, None, [row], [], None, 3)
    assert (row.status, row.speedup > 1, result.best, result.lines) == ("changes-loss", True, None, ())
    assert "changed with cudnn" in result.verdict


def test_a_burst_of_slow_steps_is_pointed_out(gpu_run):
    base, new = gpu_run(BASE), gpu_run(NEW)
    times = msgspec.structs.replace(new.summary.step_ms, true=25.0, true_samples=(20.0, 40.0, 20.0, 20.0))
    uneven = dataclasses.replace(new, summary=msgspec.structs.replace(new.summary, step_ms=times))
    assert judge(alone("cudnn"), base, base, new).reason is None
    assert judge(alone("cudnn"), base, base, uneven).reason.endswith("the median is 20.0 ms")


@pytest.mark.parametrize(("queued_share", "status"), [(0.0, "faster"), (None, "faster"), (0.5, "same")])
def test_on_a_cpu_a_baseline_that_waited_for_a_core_makes_no_fix_faster(gpu_run, monkeypatch, queued_share, status):
    monkeypatch.setattr("traceattn.trials.judging.CPU_NOISE", 0.0)  # The samples differ by little.

    def on_cpu(name, share):
        run = gpu_run(name, msgspec.structs.replace(USUAL, queued_share=share))
        return dataclasses.replace(run, signs=dataclasses.replace(run.signs, on_gpu=False))

    base, new = on_cpu(BASE, queued_share), on_cpu(NEW, 0.0)
    assert judge(alone("cudnn"), base, base, new).status == status


def test_a_gain_that_the_rerun_also_shows_is_noise(gpu_run):
    base, new = gpu_run(BASE), gpu_run(NEW)
    row = judge(alone("cudnn"), base, new, new)
    assert row.status == "same"
    unlike = summarise_trials("train.py", base, gpu_run("vit_b8_flash"), None, [row], [], None, 3)
    assert "unsteady" in [finding.code for finding in unlike.findings]


@pytest.fixture(scope="module")
def result(gpu_run):
    base = gpu_run(BASE, msgspec.structs.replace(USUAL, first_steps=5, first_steps_s=1.0))
    new = gpu_run(NEW, msgspec.structs.replace(USUAL, first_steps=5, first_steps_s=31.0))
    rows = [
        judge(alone("cudnn", 20.0), base, base, new),
        unmeasured_row(alone("bf16"), "failed", "the script crashed: <script>\x1b[31m"),
        unmeasured_row(alone("no-sync"), "not-applicable", "it needs an edit"),
    ]
    return Trial(summarise_trials("train.py", base, base, None, rows, [alone("compile")], "out-of-time", 4))


@pytest.mark.parametrize("format", ["text", "markdown", "html"])
def test_every_format_has_the_verdict_the_lines_and_the_reasons(result, format):
    text = result.render(format)
    for part in ("measured; losses agree; add this line.", "CUDNN_ATTENTION", "loss.detach()", "30 s", "time ran out"):
        assert part in text
    assert "\x1b" not in text
    assert format == "text" or "crashed: <script>" not in text


def test_the_frame_the_plot_and_the_json_have_the_same_steps(result):
    first = json.loads(result.render("json"))["trials"][0]
    assert result.trials["step_ms"][0] == first["step_ms"]
    assert result.trials["loss_drift"].isna().tolist() == [False, True, True]
    marks = {trace.name: (trace.y, trace.x) for trace in result.plot().data}
    assert marks["faster"] == (("cudnn",), (first["step_ms"],))
    assert marks["predicted"] == (("cudnn",), (20.0,))
