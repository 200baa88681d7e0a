"""The SQLite export of Nsight Systems."""

import gzip
import json
import lzma
import random
import sqlite3
import zipfile
from contextlib import closing, suppress

import pytest
from nsight_exports import SECRET, write_export
from paper import FLASH_BACKWARD, GEMM, Paper, codes, microseconds, simulate

import traceattn
from traceattn.trace.nsight.names import kernel_name, split_label
from traceattn.trace.reader import read_trace

PROGRAM = [("data", 50, 0), ("attention", 20, 40), ("matmul", 20, 100), ("item", 5, 0)]
CAUSAL_FLASH = "void flash::flash_fwd_kernel<Flash_fwd_kernel_traits<64, cutlass::bfloat16_t>, false, true, false>(P)"


@pytest.fixture
def export(tmp_path):
    def write(*papers, name="run.sqlite", **options):
        return write_export(tmp_path / name, *(json.loads(paper.text()) for paper in papers), **options)

    return write


def figures(path):
    return traceattn.load(path).to_dict()


def text_of(report, code):
    return next(finding["text"] for finding in report["findings"] if finding["code"] == code)


def change(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return path


@pytest.mark.parametrize("name", ["gpt_mask", "vit_b8_math"])
def test_a_real_run_has_the_figures_that_torchs_profiler_gives(name, sample, loaded, tmp_path):
    path = write_export(tmp_path / "run.sqlite", json.loads(lzma.decompress(sample(name).read_bytes())))
    found, expected = figures(path), loaded(name).to_dict()
    assert found["budget_ms"] == pytest.approx(expected["budget_ms"], abs=0.01)
    assert found["kernels"] == expected["kernels"]
    for key in ("backend", "phase", "count", "device_ms", "model_tflops"):
        assert [one[key] for one in found["attention"]["calls"]] == [one[key] for one in expected["attention"]["calls"]]
    assert (found["steps_from"], found["environment"]["device"]) == ("markers", expected["environment"]["device"])
    assert "unknown-peak" not in codes(found)


def test_the_kernels_name_gives_the_dtype_and_the_causal_flag(export):
    (call,) = figures(export(Paper().step(0, 100).sdpa(0, 10, 40, kernel=CAUSAL_FLASH)))["attention"]["calls"]
    assert (call["kernel"], call["shape"]["dtype"], call["shape"]["causal"]) == (CAUSAL_FLASH, "bf16", True)
    assert call["tflops"] == pytest.approx(2 * 2 * 4 * 128 * 128 * 64 / 40e6)
    assert kernel_name("k<(unsigned long)3, (int)-1, <unnamed>::T>(int)") == "k<3ul, -1, (anonymous namespace)::T>(int)"


@pytest.mark.parametrize(
    ("label", "parts"),
    [
        ("aten::mm, seq = 7, op_id = 4, sizes = [[8], []], input_op_ids = [(1,0)]", ("aten::mm", 7, "[[8], []]", True)),
        ("FSDP::pre_forward (a, b), op_id = 12", ("FSDP::pre_forward (a, b)", -1, "", True)),
        ("MmBackward0, seq = 0", ("MmBackward0", 0, "", True)),
        ("warm up, seq = long", ("warm up, seq = long", -1, "", False)),
    ],
)
def test_each_field_of_a_label_is_optional(label, parts):
    assert split_label(label) == parts


def test_a_node_within_a_checkpoint_is_not_linked_to_the_main_threads_op_of_its_number(export):
    paper = Paper().step(0, 400).sdpa(0, 10, 40, sequence=1).op("CheckpointFunction", 20, 5, sequence=2)
    paper.node("CheckpointFunctionBackward", 100, 100, 2).op("aten::mm", 110, 10, sequence=1, thread=2)
    paper.node("MmBackward0", 130, 20, 1).launch(GEMM, 135, 140, 70, thread=2)
    paper.node("ScaledDotProductFlashAttentionBackward0", 210, 20, 1).launch(FLASH_BACKWARD, 215, 220, 90, thread=2)
    budget = microseconds(figures(export(paper))["budget_ms"])
    assert (budget["attention"], budget["matmul"]) == (130, 70)


@pytest.mark.parametrize("devices", [(0, 1), (0, 0)], ids=["own numbers", "each sees only its GPU"])
def test_each_process_is_a_rank_though_their_ids_repeat(export, devices):
    papers = [Paper(device=device) for device in devices]
    for paper, attention_us in zip(papers, (40, 70), strict=True):
        paper._correlation = 0
        paper.step(0, 100).sdpa(0, 10, attention_us)
    loader = Paper().op("aten::stack", 0, 90)
    ranks = figures(export(*papers, loader))["ranks"]
    assert [(rank["rank"], rank["attention_ms"]) for rank in ranks] == [(0, 0.04), (1, 0.07)]


def test_a_folder_holds_an_export_for_each_machine_beside_other_files(export, tmp_path):
    for node in range(2):
        export(
            *(Paper(device=gpu).step(0, 100).sdpa(0, 10, 20 * node + 10 * gpu + 10) for gpu in range(2)),
            name=f"trace{node}.sqlite",
        )
        (tmp_path / f"trace{node}.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report")
    change(tmp_path / "optuna.sqlite", "CREATE TABLE trials (id)")
    report = figures(tmp_path)
    assert [rank["attention_ms"] for rank in report["ranks"]] == [0.01, 0.02, 0.03, 0.04]
    assert not any("nsys-rep" in finding["text"] or "optuna" in finding["text"] for finding in report["findings"])


def test_a_capture_without_steps_counts_what_ran_in_it(export):
    paper = Paper()
    paper.work(CAUSAL_FLASH, 0, 300)  # its launch came before the capture
    paper.sdpa(0, 301, 200).op("aten::mm", 480, 10).call("cudaLaunchKernel", 482, 2)  # still queued at the end
    report = figures(export(paper))
    assert microseconds(report["budget_ms"])["attention"] == 500
    assert not {"kernels-missing", "uncounted-work"} & set(codes(report))
    assert 'nvtx.range(f"step {number}")' in text_of(report, "inferred-steps")

    assert figures(export(paper.step(0, 510), name="marked.sqlite"))["attention"]["forward_ms"] == 0.2


def test_kernels_that_stop_long_before_the_capture_does_are_lost(export):
    paper = Paper().sdpa(0, 10, 100).op("aten::mm", 480, 10).call("cudaLaunchKernel", 482, 2)
    assert "kernels-missing" in codes(figures(export(paper)))


def test_what_is_missing_comes_with_the_flag_that_records_it(export):
    paper = simulate(PROGRAM)
    assert "--pytorch=autograd-shapes-nvtx" in text_of(figures(export(paper, shapes=False)), "no-shapes")
    bare = figures(export(paper, name="bare.sqlite", ranges=False))
    assert "no ops" in text_of(bare, "nsight-export")
    assert bare["attention"]["forward_ms"] * bare["steps"] == pytest.approx(0.12)
    on_host = export(Paper().step(0, 100).op("aten::mm", 0, 50), name="host.sqlite")
    assert "--trace=cuda,nvtx" in text_of(figures(on_host), "no-device-events")


def test_attention_is_unknown_where_a_graph_hides_its_kernels(export):
    report = figures(export(Paper().step(0, 100).call("cudaGraphLaunch", 0, 5).work("whole graph", 10, 80)))
    assert (report["attention"]["forward_ms"], report["step_ms"]["device_busy"]) == (None, 0.08)
    assert "--cuda-graph-trace=node" in text_of(report, "attention-unresolved")


def test_the_environment_reaches_no_report_and_no_archive(export, tmp_path):
    path = export(simulate(PROGRAM).range("upload to gpubox-seven", 0, 1))
    report = traceattn.load(path)
    assert SECRET not in repr(read_trace(str(path)))
    archive = traceattn.share(path, output=tmp_path / "bug.zip")
    with zipfile.ZipFile(archive) as opened:
        shared = [opened.read(name) for name in opened.namelist() if not name.endswith(".gz")]
        shared.append(gzip.decompress(opened.read("trace.json.gz")))
    for text in (*shared, report.render("json").encode(), report.render(details=True).encode()):
        assert SECRET.encode() not in text
    assert not any(b"gpubox" in text for text in shared)
    assert figures(archive)["budget_ms"] == report.to_dict()["budget_ms"]
    assert "nsight-export" in codes(figures(archive))


def test_two_exports_compare(export, command):
    slow, fast = (export(simulate([("attention", 20, us)]), name=f"{us}.sqlite") for us in (400, 200))
    assert "2.00x" in command("compare", slow, fast).stdout


@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_nothing_is_written_beside_the_file(export, tmp_path, mode):
    path = change(export(simulate(PROGRAM), name="a?b#c%41.sqlite"), f"PRAGMA journal_mode = {mode}")
    before = path.read_bytes(), tmp_path.stat().st_mtime_ns
    assert figures(path)["steps"] == 3
    assert (path.read_bytes(), tmp_path.stat().st_mtime_ns) == before
    assert list(tmp_path.iterdir()) == [path]


def test_an_export_may_be_compressed_or_have_newer_tables(export, tmp_path):
    path = export(simulate(PROGRAM))
    expected = figures(path)["budget_ms"]
    change(path, "ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL RENAME TO CUPTI_ACTIVITY_KIND_KERNEL_V2")
    (tmp_path / "run.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert figures(tmp_path / "run.gz")["budget_ms"] == expected


def test_a_report_of_nsight_gets_the_command_that_exports_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my run.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report 2.8\0")
    for named in ("my run.nsys-rep", "."):
        with pytest.raises(traceattn.TraceError, match=r"nsys export --type=sqlite 'my run\.nsys-rep'"):
            traceattn.load(named)


ENDLESS = "WITH RECURSIVE n(start) AS (SELECT 1 UNION ALL SELECT start + 1 FROM n) SELECT start FROM n"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("CREATE TABLE runs (loss)", "not an export of Nsight Systems"),
        ("CREATE TABLE StringIds (id, value)", "holds no kernels.*--trace=cuda"),
        (f"CREATE TABLE StringIds (id, value); CREATE VIEW NVTX_EVENTS AS {ENDLESS}", "holds no kernels"),
        ("CREATE TABLE StringIds (id, value); CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start)", "has no column end"),
    ],
)
def test_another_database_is_refused(tmp_path, script, message):
    with pytest.raises(traceattn.TraceError, match=message):
        traceattn.load(change(tmp_path / "other.sqlite", script))


def test_damage_is_named_and_never_crashes(export):
    path, dice = export(simulate(PROGRAM, steps=8)), random.Random(1)
    whole = path.read_bytes()
    for cut_off in (whole[: len(whole) // 2], gzip.compress(whole)[:-200]):
        path.write_bytes(cut_off)
        with pytest.raises(traceattn.TraceError, match="cut off or damaged"):
            traceattn.load(path)
    used = [at for at, byte in enumerate(whole) if byte and at > 16]
    for _ in range(60):
        garbled = bytearray(whole)
        for at in dice.sample(used, 6):
            garbled[at] = dice.randrange(256)
        path.write_bytes(garbled)
        with suppress(traceattn.TraceError):
            assert traceattn.load(path).render()
