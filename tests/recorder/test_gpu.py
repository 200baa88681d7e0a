from collections import Counter
from dataclasses import replace
from statistics import mean, median

import pytest

from traceattn.recorder.bench import run_bench
from traceattn.recorder.options import Options
from traceattn.trace.formats.benchmark import Problem

torch = pytest.importorskip("torch")

from traceattn.recorder.recorder import record_steps  # noqa: E402

pytestmark = pytest.mark.gpu
sdpa = torch.nn.functional.scaled_dot_product_attention
LONG = Problem(batch=2, heads=16, kv_heads=16, q_len=8192, kv_len=8192, head_dim=64, dtype="bf16")


@pytest.fixture
def record(tmp_path, read):
    return lambda step: read(record_steps({"a": step}, {"a": tmp_path}, Options(timed=10))["a"][0])


def random(*shape, dtype=torch.float16):
    return torch.randn(shape, dtype=dtype, device="cuda")


@pytest.mark.parametrize("side_stream", [False, True])
def test_timing_a_host_that_runs_ahead_gives_the_devices_pace_and_drops_no_kernel(record, side_stream):
    x = random(8192, 8192)
    stream = torch.cuda.Stream() if side_stream else torch.cuda.current_stream()

    def step():
        with torch.cuda.stream(stream):
            for _ in range(5):
                x @ x

    trace = record(step)
    launched = {event["args"].get("correlation") for event in trace.of("cuda_runtime", "cuda_driver")}
    kernels = [event for event in trace.of("kernel") if event["args"]["correlation"] in launched]
    assert set(Counter(event["name"] for event in kernels).values()) == {15}
    device_ms = sum(event["dur"] for event in kernels) / 3000
    assert mean(trace.recorded["step_ms"]) == pytest.approx(device_ms, rel=0.15)
    assert min(trace.recorded["host_issue_ms"]) < device_ms / 2


def test_the_time_to_issue_a_short_step_is_that_of_a_warm_host(tmp_path, read):
    def step_of(batch, length):
        q = random(batch, 16, length, 128).requires_grad_()
        return lambda: torch.autograd.grad(sdpa(q, q, q), q, q)

    # The host does the same work for both, and is the limit of the small one.
    steps = {"large": step_of(8, 2048), "small": step_of(1, 128)}
    paths = record_steps(steps, {name: tmp_path / name for name in steps}, Options(timed=60))
    large, small = (read(paths[name][0]).recorded for name in steps)
    # A cold host takes over twice as long. On a shared machine, so does a warm one for spells of many steps.
    assert 0.5 * min(small["step_ms"]) < min(large["host_issue_ms"]) < 1.5 * median(small["step_ms"])


def test_torchs_reasons_are_stored(record):
    q = random(2, 4, 128, 64, dtype=torch.float32)
    (call,) = record(lambda: sdpa(q, q, q)).recorded["sdpa"]
    assert call["chosen"] == "sdpa-efficient"
    assert set(call["refused"]) == {"sdpa-flash", "sdpa-cudnn"}
    assert all("dtype" in reason and "disabled" not in reason for reason in call["refused"].values())


def test_flex_density_is_seen_inside_a_compiled_function(record):
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    q = random(2, 4, 1024, 64)
    mask = flex.create_block_mask(lambda batch, head, row, column: row >= column, None, None, 1024, 1024)
    model = torch.compile(lambda q: flex.flex_attention(q, q, q, block_mask=mask).sin())
    (call,) = record(lambda: model(q)).recorded["flex"]
    assert call == {"query": [2, 4, 1024, 64], "key": [2, 4, 1024, 64], "density": 36 / 64}


@pytest.mark.parametrize("package", ["torch.nn.attention.varlen", "flash_attn"])
def test_varlen_lengths_are_stored(record, package):
    module = pytest.importorskip(package)
    attend = module.flash_attn_varlen_func if package == "flash_attn" else module.varlen_attn
    q, offsets = random(700, 4, 64, dtype=torch.bfloat16), torch.tensor([0, 300, 700], dtype=torch.int32, device="cuda")
    trace = record(lambda: attend(q, q, q, offsets, offsets, 400, 400))
    assert trace.recorded["varlen"] == [{"query_lengths": [300, 400], "key_lengths": [300, 400]}]


def test_device_time_agrees_with_cuda_events_on_long_kernels():
    for row in run_bench([LONG], ["sdpa-flash", "sdpa-efficient"], {}, backward=True, repeats=10).measurements:
        assert row.correct, row
        for phase in (row.forward, row.backward):
            assert median(phase.device_ms) == pytest.approx(median(phase.event_ms), rel=0.05), row


def test_out_of_memory_skips_only_its_row():
    huge = replace(LONG, batch=1, heads=64, kv_heads=64, q_len=32768, kv_len=32768)
    math, flash = run_bench([huge], ["sdpa-math", "sdpa-flash"], {}, backward=False, repeats=1).measurements
    assert (math.skipped, flash.correct) == ("Out of memory.", True)
