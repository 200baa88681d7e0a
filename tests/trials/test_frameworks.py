"""The patch for each framework: it is measured as a trial would, applied with git, and run by plain Python."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from trials import framework_scripts as scripts

from traceattn.api.trial_runs import Starts
from traceattn.recorder.options import Options, silent
from traceattn.recorder.script.plan import Plan
from traceattn.trials.judging import judge, took_effect
from traceattn.trials.planning import Planner
from traceattn.trials.variants import Variant

pytest.importorskip("torch")

PYTHON = [sys.executable, "train.py"]
TORCHRUN = [str(Path(sys.executable).with_name("torchrun")), "--standalone", "--nproc-per-node", "2", "train.py"]
CASES = {
    "trainer": (
        scripts.TRAINER,
        PYTHON + scripts.TRAINER_OPTIONS.split(),
        "bf16 no-recompute sdpa fused-optimizer",
        "--bf16 True",
    ),
    "trl": (scripts.TRL, PYTHON, "bf16 no-recompute", "_checkpointing=False"),
    "lightning": (scripts.LIGHTNING, PYTHON, "bf16 no-recompute no-data-wait", 'precision="bf16-mixed"'),
    "accelerate": (scripts.ACCELERATE, PYTHON, "bf16 fused-optimizer no-data-wait", 'mixed_precision="bf16"'),
    "torchrun": (scripts.TORCHRUN, TORCHRUN, "bf16 no-recompute fused-optimizer", "with torch.autocast("),
}


def run_alone(command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.rpartition("RESULT")[2])


@pytest.mark.parametrize("framework", CASES)
def test_the_patch_takes_effect_and_keeps_the_losses_and_the_checkpoint(framework, tmp_path, monkeypatch):
    script, command, fixes, in_its_terms = CASES[framework]
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(script)
    Path("parts").mkdir()
    Path("parts/net.py").write_text(scripts.NET)
    starts = Starts(Plan(tmp_path / "trials", Options(skip=2, timed=3, warmup=1, active=1)), 10, None, silent)
    base = starts.baseline(Variant(tuple(command)))
    planner = Planner(base, command)
    candidate = planner.candidate(tuple(fixes.split()), planner.original, base, was_asked=True)
    assert candidate.fixes == tuple(fixes.split()), candidate
    variant = candidate.variant
    assert in_its_terms in f"{variant.diff_text()} {variant.command_text()}"

    measured = starts.run(variant)
    assert [fix for fix in candidate.fixes if not took_effect(fix, base, measured)] == []
    assert judge(variant, base, None, measured, []).status == "same"

    before = run_alone(command)
    subprocess.run(["git", "apply", "-"], input=variant.diff(), check=True)
    after = run_alone(variant.command)
    assert [(before["signs"][fix], after["signs"][fix]) for fix in candidate.fixes] == [(False, True)] * len(
        candidate.fixes
    )
    assert after["losses"] == pytest.approx(before["losses"], abs=0.03 * max(before["losses"]))
    assert after["keys"] == before["keys"]
    if framework == "lightning":
        refused = planner.candidate(("bf16", "fused-optimizer"), variant, measured, was_asked=True)
        assert "Lightning cannot clip" in str(refused)
