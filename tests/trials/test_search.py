"""The rounds and the proof, on a made-up script whose true steps are known."""

import dataclasses
import itertools
import math
import random

import msgspec
import pytest

from traceattn.api.report import advisor_of
from traceattn.api.result import summary_of
from traceattn.api.trial import Trial
from traceattn.causes.patches import Patch
from traceattn.trace.formats.trial import Epoch, Fingerprint, Observed
from traceattn.trials import search
from traceattn.trials.judging import judge
from traceattn.trials.planning import Candidate, parse_fixes
from traceattn.trials.records import TrialSummary
from traceattn.trials.runs import Run
from traceattn.trials.summarising import summarise_trials
from traceattn.trials.timings import Sample, Timings
from traceattn.trials.variants import Variant

USUAL = Observed(losses=(10.0, 9.0, 8.0), first_steps=5, first_steps_s=1.0)


def variant(*fixes):
    patched = {"/train.py": "".join(f"{line}\n" for line in ("start", *fixes)).encode()} if fixes else {}
    return Variant(("python",), {fix: Patch([]) for fix in fixes}, {"/train.py": b"start\n"}, patched)


class Script:
    """The planner and the starter of a search. `step_ms` and `advice` take the set of fixes."""

    original = variant()

    def __init__(self, report, step_ms, advice=lambda _: [], observed=lambda _: USUAL, most_starts=math.inf):
        self.report, self.step_ms, self.advice, self.observed, self.most_starts = (
            report,
            step_ms,
            advice,
            observed,
            most_starts,
        )
        self.started = []

    def candidate(self, fixes, on, run, *, was_asked):
        return Candidate(fixes, variant(*on.parts, *fixes))

    def variant(self, parts):
        return variant(*parts)

    def run(self, one, *, is_rerun=False):
        fixes, summary = set(one.parts), summary_of(self.report)
        self.started.append(one.name)
        times = msgspec.structs.replace(summary.step_ms, true=self.step_ms(fixes), true_samples=())
        findings = [msgspec.structs.replace(summary.findings[0], kind="advice", fix=fix) for fix in self.advice(fixes)]
        summary = msgspec.structs.replace(summary, step_ms=times, findings=tuple(findings))
        return Run(summary, advisor_of(self.report), (self.observed(fixes),), one.name)

    def time(self, one, first):
        return self.run(one).sample

    def has_time_for(self, variants):
        return len(self.started) + len(variants) <= self.most_starts

    def say(self, text):
        pass


@pytest.fixture
def tried(loaded, monkeypatch):
    monkeypatch.setattr(search, "took_effect", lambda *_: True)

    def run(step_ms, chosen=None, **script):
        script = Script(loaded("vit_b512_flash"), step_ms, **script)
        rounds = search.Search(script.run(script.original), script, script)
        rounds.run(chosen and parse_fixes(chosen))
        return summarise_trials("train.py", rounds, len(script.started)), script.started

    return run


def statuses(result):
    return {row.fix: row.status for row in result.trials}


def test_commas_part_trials_and_plus_signs_join_fixes():
    assert parse_fixes(["bf16, compile", "bf16+cudnn,cudnn+bf16"]) == [("bf16",), ("compile",), ("bf16", "cudnn")]


def test_a_winner_opens_the_way_for_the_next_and_the_proof_alternates(tried):
    steps_ms = {(): 100, ("compile",): 100, ("bf16",): 40, ("bf16", "compile"): 20}
    result, started = tried(lambda fixes: steps_ms[tuple(sorted(fixes))], advice=lambda _: ["compile", "bf16"])
    assert statuses(result) == {"compile": "same", "bf16": "faster", "bf16+compile": "faster"}
    assert [(part.fix, round(part.speedup, 3)) for part in result.parts] == [("bf16", 2.5), ("compile", 2)]
    assert started[-4:] == ["baseline", "bf16+compile", "bf16+compile", "baseline"]
    assert result.proof.speedup_low < result.proof.speedup == pytest.approx(5) and result.proof.pairs == 2
    assert result.lines == ("bf16", "compile") and "5.00x as fast" in result.verdict


def test_a_part_that_a_later_one_makes_needless_is_dropped(tried):
    result, _ = tried(
        lambda fixes: 30 if "compile" in fixes else 60 if fixes else 100, advice=lambda _: ["sdpa", "compile"]
    )
    assert (result.best, result.lines) == ("compile", ("compile",))


def test_fixes_that_are_named_run_alone_and_their_winners_together(tried):
    result, _ = tried(
        lambda fixes: 100 - 30 * ("bf16" in fixes) - 20 * ("sdpa" in fixes) + 50 * ("tf32" in fixes), "sdpa,tf32,bf16"
    )
    assert statuses(result) == {"sdpa": "faster", "tf32": "slower", "bf16": "faster", "bf16+sdpa": "faster"}
    assert result.best == "bf16+sdpa" and result.trials[-1].against == "bf16"


def test_a_fix_that_changes_the_loss_never_wins(tried):
    result, _ = tried(
        lambda fixes: 10 if fixes else 100,
        "bf16",
        observed=lambda fixes: Observed(losses=(10, 9, None if fixes else 8)),
    )
    assert (statuses(result), result.patch, result.best) == ({"bf16": "changes-loss"}, None, None)


def test_a_gain_that_the_proof_does_not_show_gives_no_patch_and_no_second_proof(tried):
    lucky = iter([50])
    result, started = tried(lambda fixes: next(lucky, 100) if fixes else 100, "bf16")
    assert (statuses(result), result.patch) == ({"bf16": "same"}, None)
    assert "not confirmed" in result.verdict and len(started) == 3 + 2 * search.MOST_PAIRS


def test_time_is_kept_for_the_proof(tried):
    result, _ = tried(lambda fixes: 100 / 2 ** len(fixes), advice=lambda _: ["bf16", "compile"], most_starts=7)
    assert (result.best, result.proof.pairs, result.stopped) == ("bf16", 2, "out-of-time")
    assert [one.fix for one in result.untried] == ["compile"]


def test_a_large_gain_needs_no_repeat_before_the_proof(tried):
    base_ms = itertools.cycle([100, 110])
    result, started = tried(lambda fixes: 20 if fixes else next(base_ms), "bf16")
    assert result.best == "bf16" and len(started) == 3 + 2 * search.LEAST_PAIRS


def test_a_gain_that_there_was_no_time_to_repeat_is_not_called_none(tried):
    base_ms = itertools.cycle([100, 150])
    result, _ = tried(lambda fixes: 50 if fixes else next(base_ms), "bf16", most_starts=3)
    assert (result.patch, result.trials[0].settled) == (None, False)
    assert "With bf16 it seemed 2.45x as fast" in result.verdict and "bf16      unsure" in str(Trial(result))


def test_a_one_off_cost_is_paid_back(tried):
    def observed(fixes):
        return msgspec.structs.replace(USUAL, first_steps_s=30.25 if fixes else 0.5)

    result, _ = tried(lambda fixes: 50 if fixes else 100, "compile", observed=observed)
    assert result.proof.one_off_s == pytest.approx(30) and result.proof.payback_steps in (600, 601)
    assert "30 s longer to start" in result.verdict


@pytest.mark.parametrize("scatter", [0.01, 0.05, 0.3])
def test_three_fixes_that_do_nothing_hardly_ever_get_a_verdict(tried, scatter):
    chance, trials = random.Random(0), 100
    results = [tried(lambda _: 100 * chance.lognormvariate(0, scatter), "no-sync,tf32,sdpa")[0] for _ in range(trials)]
    assert sum(set(statuses(result).values()) != {"same"} for result in results) < trials / 10
    assert sum(result.patch is not None for result in results) <= 1


@pytest.mark.parametrize(("unqueued_ms", "status"), [(200, "faster"), (100, "same")])
def test_a_baseline_that_waited_for_a_core_makes_no_fix_faster(unqueued_ms, status):
    timings = Timings()
    for _ in range(2):
        timings.add("baseline", Sample(200, unqueued_ms, 0.025))
    timings.add("fix", Sample(100, 100, 0.025))
    assert timings.status("baseline", "fix", 0.05) == status


def test_other_batches_on_any_rank_never_win_even_if_the_losses_agree(loaded):
    def run(*checksums):
        epochs = [(Epoch("Texts", 0, 2, (Fingerprint(0, ()), Fingerprint(one, ()))),) for one in checksums]
        plain = Script(loaded("vit_b512_flash"), lambda _: 100).run(variant())
        return dataclasses.replace(plain, ranks=tuple(Observed(losses=USUAL.losses, epochs=one) for one in epochs))

    row = judge(variant("no-data-wait"), run(1, 2), run(1, 2), run(1, 3), [])
    assert (row.status, row.loss_check, row.batch_check) == ("changes-loss", "agree", "differ")


def test_other_micro_batches_are_compared_by_the_sum_of_each_step(loaded):
    def run(losses, steps):
        return Script(
            loaded("vit_b512_flash"), lambda _: 100, observed=lambda _: Observed(losses=losses, loss_steps=steps)
        ).run(variant())

    base = run((4, 6, 3, 5, 2, 4), (0, 0, 1, 1, 2, 2))
    assert judge(variant("bf16"), base, None, run((10, 8, 6), (0, 1, 2)), []).loss_check == "agree"
    assert judge(variant("bf16"), base, None, run((5, 4, 3), (0, 1, 2)), []).loss_check == "differ"


@pytest.mark.parametrize("format", ["text", "markdown", "html", "json"])
def test_every_format_has_the_verdict_and_the_patch(tried, format):
    result = Trial(tried(lambda fixes: 50 if fixes else 100, "bf16")[0])
    assert "2.00x as fast" in result.render(format) and "+bf16" in result.render(format)
    assert list(result.trials["step_ms"]) == [pytest.approx(50)] == list(result.plot().data[1].x)


def test_a_trial_that_the_first_release_saved_keeps_every_key(root):
    stored = msgspec.json.decode((root / "tests/formats/trial_v1_sgd.json").read_bytes())
    again = Trial(msgspec.convert(stored, TrialSummary)).to_dict()
    assert all(row.items() >= old.items() for row, old in zip(again.pop("trials"), stored.pop("trials"), strict=True))
    assert again.items() >= stored.items()


def doubts(result):
    return [finding.code for finding in result.findings]


def test_a_patch_with_no_time_for_its_proof_says_so(tried):
    def step_ms(fixes):
        return 20 if fixes else 100

    assert "unproven" in doubts(tried(step_ms, ["bf16"], most_starts=3)[0])
    assert "unproven" not in doubts(tried(step_ms, ["bf16"])[0])


def test_a_script_whose_two_runs_differ_is_doubted(tried):
    steps_ms, losses = itertools.cycle([100, 130]), itertools.cycle([(10.0, 9.0, 8.0), (10.0, 7.0, 4.0)])
    result, _ = tried(lambda _: next(steps_ms), ["bf16"], observed=lambda _: Observed(losses=next(losses)))
    assert {"unsteady", "losses-vary"} <= set(doubts(result))
    assert not {"unsteady", "losses-vary"} & set(doubts(tried(lambda _: 100, ["bf16"])[0]))


def test_a_script_that_fails_at_its_second_start_is_doubted(tried, monkeypatch):
    run = Script.run
    monkeypatch.setattr(Script, "run", lambda *args, is_rerun=False: "it crashed" if is_rerun else run(*args))
    assert "rerun-failed" in doubts(tried(lambda _: 100, ["bf16"])[0])
