import ast
import json
import lzma
import re
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paper import Paper

import traceattn
from traceattn.api.sharing import reproducer
from traceattn.sharing.repro.case import checksum
from traceattn.sharing.repro.ops import REBUILDABLE
from traceattn.sharing.repro.script import write_script

torch = pytest.importorskip("torch")
F = torch.nn.functional


def script_of(*reports, op=None):
    return write_script([report._study for report in reports], op)


def defined_by(script):
    names = {"__name__": "reproducer"}
    exec(script, names)
    return names


def profiled(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        step()
    return traceattn.load(profile)


def replayed(script):
    """The report on one forward and backward pass of the script's first call."""
    call, inputs = defined_by(script)["call_1"]()
    inputs = [one.requires_grad_() for one in inputs]
    return profiled(lambda: torch.autograd.grad(call().sum(), inputs) if inputs else call())


def arguments_of(report, op):
    events = report._study.timeline.events
    return {events.input_texts[events.inputs[row]] for row in report._study.timeline.ops.named(f"^{op}$").row}


def projected():
    return torch.randn(2, 16, 3, 4, 8, requires_grad=True).permute(2, 0, 3, 1, 4).unbind()


def grouped():
    return [torch.randn(2, heads, length, 8, requires_grad=True) for heads, length in ((4, 16), (2, 24), (2, 24))]


def under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        return F.scaled_dot_product_attention(*projected(), torch.zeros(16, 16))


CALLS = {
    "strides": lambda: F.scaled_dot_product_attention(*projected(), is_causal=True, scale=0.3),
    "grouped heads": lambda: F.scaled_dot_product_attention(*grouped(), enable_gqa=True, dropout_p=0.25),
    "expanded mask": lambda: F.scaled_dot_product_attention(
        *projected(), torch.ones(2, 1, 1, 16, dtype=torch.bool).expand(2, 4, 16, 16)
    ),
    "three dimensions": lambda: F.scaled_dot_product_attention(*torch.randn(3, 2, 16, 8, requires_grad=True)),
    "autocast": under_autocast,
}


@pytest.mark.parametrize("name", CALLS)
def test_the_script_makes_the_same_call(name):
    original = profiled(lambda: CALLS[name]().sum().backward())
    again = replayed(script_of(original))
    op = "aten::scaled_dot_product_attention"
    assert arguments_of(again, op) == arguments_of(original, op)
    assert set(again.attention.phase + again.attention.backend) == set(
        original.attention.phase + original.attention.backend
    )


def test_after_a_fallback_torch_chooses_and_the_script_shows_its_choice(capsys):
    def said_by(script):
        with pytest.raises(SystemExit):
            exec(script, {"__name__": "__main__"})
        return capsys.readouterr().out

    # The CPU's flash backend takes no dropout.
    script = script_of(profiled(lambda: F.scaled_dot_product_attention(*projected(), dropout_p=0.25)))
    assert "sdpa_kernel" not in script
    assert "torch chose the math backend here on the CPU, as in the trace" in said_by(script)
    mended = script.replace("dropout_p=0.25", "dropout_p=0.0")
    assert "torch chose the flash backend here on the CPU, and the trace fell back to math" in said_by(mended)


def test_math_that_the_user_asked_for_is_asked_for_again(loaded):
    assert "sdpa_kernel(SDPBackend.MATH)" in script_of(loaded("vit_b8_math"))


def test_hand_written_attention_is_written_by_hand():
    q, k, v = projected()
    again = replayed(script_of(profiled(lambda: ((q @ k.mT).softmax(-1) @ v).sum().backward())))
    assert set(again.attention.backend) == {"hand-written"}


def test_the_command_writes_a_script_that_runs_on_the_cpu(command, tmp_path):
    with torch.profiler.profile(record_shapes=True) as profile:
        CALLS["expanded mask"]().sum().backward()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    command("repro", "trace.json", "trace.json", "-o", "out/")
    script = (tmp_path / "out/repro.py").read_text()
    assert "# The trace does not hold the contents of the mask" in script
    assert "traceattn" not in script.replace("Written by traceattn", "").replace("# traceattn checksum", "")
    done = subprocess.run([sys.executable, "out/repro.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (
        re.findall(r"(\w+): [\d.]+ us per call here, [\d.]+ us in the trace", done.stdout)
        == ["forward", "backward"] * 2
    )
    assert f"torch {torch.__version__}" in done.stdout


def test_every_op_in_the_table_is_called_as_it_was():
    def step():
        x, image = torch.randn(6, 8, requires_grad=True), torch.randn(2, 4, 6, 6, requires_grad=True)
        w, b, cube, aten = torch.randn(8, 8, requires_grad=True), torch.randn(8), torch.randn(2, 8, 8), torch.ops.aten
        outputs = [
            *(F.linear(x, w, b), x @ w, cube @ cube, torch.baddbmm(cube, cube, cube), x * x, x / 3, x**2, x - x, x + b),
            *(F.layer_norm(x, (8,), b, b), F.rms_norm(x, (8,), b, 1e-5), F.group_norm(image, 2), x.t().contiguous()),
            *(F.batch_norm(image, torch.zeros(4), torch.ones(4), training=True), x.softmax(-1), F.max_pool2d(image, 2)),
            *(F.conv2d(image, torch.randn(3, 4, 3, 3), padding=1), F.conv1d(cube, torch.randn(3, 8, 3))),
            *(
                F.conv3d(image[None], torch.randn(3, 2, 1, 1, 1)),
                F.dropout(x, 0.5),
                aten.native_dropout(x, 0.5, True)[0],
            ),
            *(F.gelu(x), F.silu(x), x.relu(), x.tanh(), x.sigmoid(), -x, x.rsqrt(), x.sqrt(), x.exp(), x.mean(-1)),
            *(F.embedding(torch.tensor([1, 7]), w), F.cross_entropy(x, torch.arange(6)), x.masked_fill(x > 0, 1.5)),
            *(x.to(torch.bfloat16).float(), x.sum(0)),
        ]
        sum(output.sum() for output in outputs).backward()
        b.clone().add_(b).sub_(b).mul_(2).div_(b).pow_(2).relu_()

    original = profiled(step)
    for op in REBUILDABLE:
        again = arguments_of(replayed(script_of(original, op=f"aten::{op}")), f"aten::{op}")
        tensors = [{text.split(b"\0")[0] for text in texts} for texts in (again, arguments_of(original, f"aten::{op}"))]
        assert tensors[0] & tensors[1], op


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        (
            "gpt_mask",
            ["CUDNN_ATTENTION", "(9437184, 64, 2304, 1), 1536)", "tensor((4096, 4096), (4096, 1), torch.bool)"],
        ),
        ("fa2_varlen", ["only torch and flash-attn", "flash_attn_varlen_func(", "880, 8040, 8040, 8040, 8040)"]),
        ("gpt_efficient", ["EFFICIENT_ATTENTION", "is_causal=True"]),
        ("flex_s128", ["torch.compile(flex_attention)", "does not hold the mask function"]),
        ("eager_gpt", ["scores.softmax(-1)", "does not hold the model's own code"]),
    ],
)
def test_the_scripts_of_real_traces(loaded, name, parts):
    script = script_of(loaded(name))
    assert "call_1" in defined_by(script)
    assert [part for part in parts if part not in script] == []
    for call in loaded(name).to_dict()["attention"]["calls"]:
        assert f"{call['phase']}=({round(call['device_us_per_call'], 2)}, {checksum(call['kernel'])})" in script


def test_the_script_sums_kernels_as_the_report_does(loaded, sample):
    script = defined_by(script_of(loaded("sdpa_default")))
    script["DEVICE"] = "cuda"
    events = json.loads(lzma.decompress(sample("sdpa_default").read_bytes()))["traceEvents"]
    steps = {event["name"] for event in events if event.get("cat") == "user_annotation"}
    total_us = sum(sum(kernels.values()) for step in steps for kernels in script["passes"](events, step))
    assert total_us / 3e3 == pytest.approx(loaded("sdpa_default").to_dict()["device_ms"])


def hostile_trace(kernel, device, version, dims, dtype, value, stride):
    paper = Paper(traceattn={"version": 1, "versions": {"torch": version, version: "1"}}).step(0, 100)
    paper.top_level["deviceProperties"][0]["name"] = device
    arguments = {
        "Input Dims": [[2, 4, 8, dims]] * 3 + [[8, 8], [], [], []],
        "Input type": ["float"] * 3 + [dtype] + ["Scalar"] * 3,
        "Concrete Inputs": ["", "", "", "", value, value, value],
        "Input Strides": [[256, 64, 8, stride]] * 3,
    }
    for start, op in ((1, "aten::scaled_dot_product_attention"), (20, "aten::addmm")):
        paper.span("cpu_op", op, start, 8, **arguments).launch(kernel, start + 1, 2 * start, 10)
    return paper.load()


hostile = st.sampled_from(['"""\nEVIL()\n"""', "');EVIL()#", "{EVIL()}", "```\n<EVIL>", "1\nEVIL()", "nan", "1e999"])


@settings(max_examples=20)
@given(
    hostile,
    hostile.map("H100 {}".format),
    hostile.map("2.11{}".format),
    st.just(8) | hostile,
    st.just("bool") | hostile,
    hostile,
    st.just(1) | hostile,
)
def test_nothing_from_the_trace_becomes_code(kernel, device, version, dims, dtype, value, stride):
    report = hostile_trace(kernel, device, version, dims, dtype, value, stride)
    for op in (None, "addmm"):
        with suppress(traceattn.TraceError):
            script = script_of(report, op=op)
            assert "EVIL" not in script
            assert not {"nan", "inf"} & {node.id for node in ast.walk(ast.parse(script)) if isinstance(node, ast.Name)}


def test_hostile_names_do_not_prevent_a_script():
    report = hostile_trace("');EVIL()#", "H100 EVIL", "2.11EVIL", 8, "bool", "EVIL()", "EVIL")
    assert 'print("Trace: H100, torch 2.11")' in script_of(report)


def test_refusals_say_what_to_do(command, tmp_path, loaded):
    paper = Paper().step(0, 100).op("aten::scaled_dot_product_attention", 1, 8).launch("flash_fwd_kernel", 2, 10, 20)
    assert "record_shapes=True" in command("repro", paper.save(tmp_path / "t.json"), status=2).stderr
    with pytest.raises(traceattn.TraceError, match=r"These can: .*addmm"):
        script_of(loaded("sdpa_default"), op="aten::nonzero")
    with pytest.raises(traceattn.TraceError, match="no call of it"):
        script_of(loaded("sdpa_default"), op="mm")


def test_the_markdown_holds_the_script_and_asks_for_missing_versions(loaded):
    pair = loaded("sdpa_s128"), loaded("flex_s128")
    for result, script in ((pair[0], script_of(pair[0])), (traceattn.compare(*pair), script_of(*pair))):
        markdown = result.render("markdown")
        assert f"<details><summary>Reproducer</summary>\n\n```python\n{script}```" in markdown
        assert "collect_env" not in markdown
    assert "collect_env" in Paper().step(0, 100).sdpa(1, 10, 20).load().render("markdown")


@pytest.mark.gpu
def test_on_a_gpu_the_script_runs_the_same_kernels(tmp_path):
    q, k, v = (torch.randn(4, 8, 1024, 64, dtype=torch.float16, device="cuda", requires_grad=True) for _ in range(3))
    with torch.profiler.profile(record_shapes=True) as profile:
        for _ in range(3):
            F.scaled_dot_product_attention(q, k, v, is_causal=True).square().sum().backward()
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    script = reproducer([str(tmp_path / "trace.json")], None)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.count("the same kernel as in the trace") == 2
