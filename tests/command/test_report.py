import json
import lzma
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
import time

import pytest


def test_the_example_needs_no_heavy_import():
    script = "from traceattn.cli import main; main()"
    arguments = [sys.executable, "-X", "importtime", "-c", script, "report", "--example"]
    done = subprocess.run(arguments, capture_output=True, encoding="utf-8", check=True)
    assert "Attention is 15% of this step." in " ".join(done.stdout.split())
    assert not {"torch", "pandas", "plotly"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    ("name", "backend", "bound", "finding"),
    [
        ("vit_b512_cudnn", "sdpa-cudnn", "device", "host-sync"),
        ("vit_b8_math", "sdpa-math", "host", "launch-overhead"),
        ("eager_gpt", "hand-written", "device", "unfused-attention"),
        ("gpt_mask", "sdpa-cudnn", "device", "explicit-mask"),
        ("gpt_loader", "sdpa-cudnn", "input", "data-wait"),
        ("flex_s128", "flex", "host", "launch-overhead"),
        ("fa2_varlen", "flash-attn-2", "device", "padded-head-dim"),
        ("sdpa_swapped_layout", "sdpa-cudnn", "device", "swapped-layout"),
    ],
)
def test_real_traces(command, sample, name, backend, bound, finding):
    figures = json.loads(command("report", sample(name), "--format", "json").stdout)
    assert ({call["backend"] for call in figures["attention"]["calls"]}, figures["bound"]) == ({backend}, bound)
    assert finding in [one["code"] for one in figures["findings"]]


def test_attention_time_matches_a_plain_sum_over_the_file(command, sample):
    events = json.loads(lzma.decompress(sample("vit_b512_flash").read_bytes()))["traceEvents"]
    attention = json.loads(command("report", sample("vit_b512_flash"), "--format", "json").stdout)["attention"]
    for phase, prefix in (("forward", "flash_fwd"), ("backward", "flash_bwd")):
        total_us = sum(e["dur"] for e in events if e.get("cat") == "kernel" and f"::{prefix}" in e["name"][:40])
        assert attention[f"{phase}_ms"] == pytest.approx(total_us / 3000)


def test_scenarios_that_were_asked_for_come_first(command):
    done = command("report", "--example", "--step-ms", 100, "--what-if", "matmul=2", "--format", "json")
    figures = json.loads(done.stdout)
    assert (figures["step_ms"]["true"], figures["what_if"][0]["scenario"]) == (100, "matmul=2")


@pytest.mark.parametrize(("backend", "status"), [("sdpa-cudnn", 0), ("sdpa-flash", 1), ("flsh", 2)])
def test_require_backend(command, sample, backend, status):
    done = command("report", sample("sdpa_default"), "--require-backend", backend, status=status)
    assert (backend in done.stderr) == bool(status)


@pytest.mark.parametrize(("percent", "status"), [(2, 1), (10, 0)])
def test_fail_if_slower(command, sample, percent, status):
    done = command(
        "compare", sample("vit_b512_cudnn"), sample("vit_b512_flash"), "--fail-if-slower", percent, status=status
    )
    assert "4.3%" in done.stderr


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "no such file"), ("", "empty"), ("a,b\n1,2\n", "not a profiler")]
)
def test_unusable_input_gives_one_line(command, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "t.json").write_text(content)
    done = command("report", "t.json", status=2)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert "t.json" in done.stderr
    assert cause in done.stderr


def test_the_suffix_names_the_format_and_a_trace_is_never_replaced(command, sample, tmp_path):
    text = lzma.decompress(sample("sdpa_default").read_bytes())
    (tmp_path / "t.json").write_bytes(text)
    command("report", "t.json", "-o", "out/report.md")
    assert (tmp_path / "out" / "report.md").read_text(encoding="utf-8").startswith("**Attention is")
    assert "is a trace" in command("report", "t.json", "-o", "t.json", status=2).stderr
    assert (tmp_path / "t.json").read_bytes() == text


def test_a_long_job_shows_progress_and_ends_cleanly_on_ctrl_c(sample, tmp_path):
    first = shutil.copy(sample("vit_b8_math"), tmp_path / "rank0.json.xz")
    for rank in range(1, 400):
        shutil.copy(first, tmp_path / f"rank{rank}.json.xz")
    terminal, stderr = pty.openpty()
    arguments = [sys.executable, "-m", "traceattn", "report", tmp_path]
    process = subprocess.Popen(arguments, stderr=stderr, env=os.environ | {"TERM": "xterm"}, start_new_session=True)

    def read_until(text):
        seen, give_up_at = b"", time.monotonic() + 60
        while text not in seen and time.monotonic() < give_up_at:
            seen += os.read(terminal, 4096) if select.select([terminal], [], [], 0.1)[0] else b""
        return seen

    assert b"Analysing ranks" in read_until(b"Analysing ranks")
    os.killpg(process.pid, signal.SIGINT)
    assert b"Traceback" not in read_until(b"interrupted.")
    assert process.wait(60) == 130


def test_reading_can_begin_before_the_analysis_is_imported():
    script = "import sys, traceattn.cli.report, traceattn.trace.parallel; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
