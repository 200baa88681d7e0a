import json

import fsspec
import pytest
from paper import ALL_REDUCE, Paper, codes

import traceattn


def rank(number, attention_us=1000, *, load_us=10, origin_us=0, **options):
    """Two steps of 5 ms: loading, attention, and an all-reduce that ends on all ranks at once."""
    paper = Paper(**{"process": 100 + number, "distributedInfo": {"rank": number, "world_size": 3}} | options)
    for start in (origin_us, origin_us + 5000):
        ready = start + load_us + 10
        paper.step(start, 5000).range("enumerate(DataLoader)", start, load_us)
        paper.sdpa(start + load_us, ready, attention_us)
        paper.launch(ALL_REDUCE, ready + 5, ready + attention_us, start + 5000 - ready - attention_us, stream=20)
    return paper


def save_job(folder, *papers):
    for number, paper in enumerate(papers):
        paper.save(folder / f"rank{number}.json")
    return folder


@pytest.fixture
def job(tmp_path):
    return save_job(tmp_path / "job", rank(0), rank(1, 3000), rank(2))


def test_the_straggler_is_the_rank_that_waits_least(job):
    report = traceattn.load(job)
    figures = report.to_dict()
    assert figures["straggler"] == 1
    assert "2.00 ms more on attention" in figures["straggler_cause"]
    assert report.ranks.exposed_communication_ms.tolist() == pytest.approx([3.98, 1.98, 3.98])
    assert "attention-imbalance" in codes(figures)


def test_a_slow_loader_is_named_as_the_cause(tmp_path):
    figures = traceattn.load(save_job(tmp_path, rank(0), rank(1), rank(2, load_us=2010))).to_dict()
    assert figures["straggler"] == 2
    assert "2.00 ms more waiting for data" in figures["straggler_cause"]


def test_even_ranks_have_no_straggler(tmp_path):
    assert traceattn.load(save_job(tmp_path, rank(0), rank(1), rank(2))).to_dict()["straggler"] is None


def test_one_unreadable_rank_is_named_and_loses_no_other(job):
    (job / "rank2.json").write_text("<html>")
    (job / "config.json").write_text('{"lr": 0.1}')
    report = traceattn.load(job)
    assert report.ranks["rank"].tolist() == [0, 1]
    assert [finding.text[:20] for finding in report.findings if finding.kind == "doubt"] == ["Left out: rank2.json"]


def test_a_glob_and_a_url_find_the_same_ranks(job):
    expected = traceattn.load(job).to_dict()["ranks"]
    for path in job.iterdir():
        fsspec.filesystem("memory").pipe(f"/job/{path.name}", path.read_bytes())
    for location in (f"{job}/rank*.json", "memory://job", "memory://job/rank*.json", f"file://{job}"):
        assert traceattn.load(location).to_dict()["ranks"] == expected


def test_tensorboards_layout_with_several_cycles(tmp_path):
    for number in range(3):
        for cycle in range(2):
            paper = rank(number, 3000 if number == 1 else 1000, origin_us=100_000 * cycle)
            paper.save(tmp_path / "log" / "run1" / f"node-{'ab'[number // 2]}_{100 + number}.17{cycle}.pt.trace.json")
    figures = traceattn.load(tmp_path / "log").to_dict()
    assert [(one["rank"], one["steps"]) for one in figures["ranks"]] == [(0, 4), (1, 4), (2, 4)]
    assert (figures["straggler"], figures["steps"], figures["step_ms"]["traced"]) == (1, 4, 5)


def test_one_file_with_several_processes_is_a_job(tmp_path):
    papers = [rank(n, us, device=n, process=100 + n) for n, us in enumerate((1000, 1000, 3000))]
    events = [event for paper in papers for event in paper.events]
    (tmp_path / "merged.json").write_text(json.dumps({"traceEvents": events}))
    figures = traceattn.load(tmp_path / "merged.json").to_dict()
    assert [one["attention_ms"] for one in figures["ranks"]] == [1, 1, 3]
    assert figures["straggler"] == 2


def test_a_folder_of_unrelated_runs_is_refused(root):
    with pytest.raises(traceattn.TraceError, match="separate runs"):
        traceattn.load(f"{root}/sample_traces/sdpa_s*")


def test_two_jobs_compare_by_all_their_ranks(job, tmp_path):
    figures = traceattn.compare(job, save_job(tmp_path / "even", rank(0), rank(1), rank(2))).to_dict()
    assert figures["change_ms"]["attention"] == pytest.approx(-2 / 3)
    assert "straggler, rank 1" in " ".join(finding["text"] for finding in figures["findings"])


def test_a_dask_cluster_gives_the_same_report(job, command):
    distributed = pytest.importorskip("distributed")
    expected = traceattn.load(job).to_dict()
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, distributed.Client(cluster) as client:
        with distributed.get_task_stream() as tasks:
            assert traceattn.load(job, executor=client).to_dict() == expected
        assert len(tasks.data) == 3
        done = command("report", job, "--scheduler", cluster.scheduler_address, "--format", "json")
    assert json.loads(done.stdout) == expected


def test_real_nccl_ranks_of_which_one_sleeps(root, command):
    """Without its sleep of 60 ms, the job took 21.4 ms per step."""
    done = command("report", root / "sample_traces" / "ddp_late", "--what-if", "no-straggler", "--format", "json")
    figures = json.loads(done.stdout)
    assert figures["straggler"] == 1
    assert "long stretches of host work" in figures["straggler_cause"]
    assert sum(row["bytes"] * row["count"] for row in figures["collectives"]) == 12_604_416
    assert figures["communication"]["transfer_ms"] == pytest.approx(11.75, abs=0.01)
    assert figures["what_if"][0]["step_ms"] == pytest.approx(21.4, rel=0.1)


def test_a_copy_between_gpus_does_not_make_one_ranks_unknown_waiting_zero():
    paper = Paper().step(0, 3000).op("symm_mem::fused_all_gather_matmul", 5, 10)
    paper.launch("Memcpy PtoP (Device -> Device)", 8, 20, 500).launch(ALL_REDUCE, 30, 600, 2000)
    figures = paper.figures()
    assert {row["name"] for row in figures["collectives"]} == {"copy", "all_reduce"}
    assert figures["communication"]["waiting_ms"] is None
