import pytest

from traceattn.recorder.options import Options
from traceattn.trace.formats.recording import FlexCall, VarlenCall

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as sdpa  # noqa: E402

from traceattn.recorder.dispatch import reason_in  # noqa: E402
from traceattn.recorder.probe import Probe, VarlenWatch, flex_call  # noqa: E402
from traceattn.recorder.recorder import record_steps  # noqa: E402
from traceattn.recorder.timing import compilations  # noqa: E402

QUICK = Options(skip=1, timed=2, warmup=1, active=2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_distinct_call_is_seen_after_autocast_with_torchs_reason(mode):
    q, probe = torch.ones(1, 2, 4, 8), Probe()
    with probe.listening(), mode():
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                sdpa(q, q, q, is_causal=True)
        sdpa(q, q, q, dropout_p=0.5)
        with sdpa_kernel(SDPBackend.MATH):
            sdpa(q, q, q, attn_mask=torch.ones(4, 4))
    plain, dropout, forced = probe.sdpa
    assert (plain.query, plain.dtype, plain.causal, plain.chosen) == ((1, 2, 4, 8), "bf16", True, "sdpa-flash")
    assert dropout.chosen == "sdpa-math"
    assert "dropout" in dropout.refused["sdpa-flash"]
    assert (forced.masked, forced.enabled, "sdpa-flash" in forced.refused) == (True, ("sdpa-math",), False)


def test_reasons_are_sorted_under_their_headings():
    messages = [
        "Memory efficient kernel not used because: (Triggered internally at sdp_utils.cpp:1.)",
        "Memory Efficient attention has been runtime disabled.",
        "Flash attention kernel not used because:",
        "No mask. (Triggered internally at sdp_utils.cpp:2.)",
        "cuDNN attention kernel not used because:",
        "Too wide.",
    ]
    assert [reason_in(messages, name) for name in ("sdpa-flash", "sdpa-cudnn")] == ["No mask.", "Too wide."]


@pytest.mark.parametrize("compiled", [False, True])
def test_recording_changes_no_loss_weight_or_random_state_and_compiles_nothing(tmp_path, compiled):
    def train(run):
        torch.compiler.reset()
        torch.manual_seed(0)
        graphs, losses = [], []
        model = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        optimizer = torch.optim.AdamW(model.parameters())
        forward = torch.compile(model, backend=lambda graph, _: graphs.append(1) or graph) if compiled else model

        def step():
            optimizer.zero_grad()
            loss = forward(torch.randn(2, 4, 8)).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

        run(step)
        return losses, len(graphs), [p.tolist() for p in model.parameters()], torch.get_rng_state().tolist()

    recorded = train(lambda step: record_steps({"a": step}, {"a": tmp_path}, QUICK))
    assert recorded == train(lambda step: [step() for _ in recorded[0]])
    # Two quiet steps must follow the one that compiled.
    assert len(recorded[0]) == QUICK.total_steps + 2 * compiled


def test_the_probe_is_not_compiled_where_the_compiler_has_skipped_the_model(tmp_path, read):
    torch.compiler.reset()
    model, graphs = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), []
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph)  # torch skips its own classes
    before = compilations()
    (path,) = record_steps({"a": lambda: model(torch.ones(2, 4, 8))}, {"a": tmp_path}, QUICK)["a"]
    assert read(path).recorded["sdpa"] and not graphs and compilations() == before


def test_a_recompile_during_timing_repeats_it(tmp_path, read):
    torch.compiler.reset()
    double, calls = torch.compile(lambda x: x * 2, backend="eager", dynamic=False), []

    def step():
        calls.append(double(torch.ones(1 if len(calls) < 4 else 2)))

    (path,) = record_steps({"a": step}, {"a": tmp_path}, QUICK)["a"]
    assert len(calls) == QUICK.total_steps + 2 + 1 + QUICK.timed
    assert "unsettled" not in read(path).recorded


def test_varlen_lengths_are_read_afterwards_unless_overwritten(monkeypatch):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    # The real kernel needs a GPU; test_gpu.py runs it.
    monkeypatch.setitem(varlen._varlen_attn._backend_fns, None, lambda q, *_, **__: tuple(q.clone() for _ in range(3)))
    q, offsets, watch = torch.ones(7, 2, 8), torch.tensor([0, 3, 7], dtype=torch.int32), VarlenWatch()
    with watch.listening():
        for _ in range(2):
            varlen.varlen_attn(q, q, q, offsets, offsets, 4, 4)
    assert watch.calls() == (VarlenCall((3, 4), (3, 4)),)
    offsets[1] = 2
    assert watch.calls() == ()


@pytest.mark.parametrize(
    ("inputs", "readable"),
    [
        ({"arg_Q": (2, 4, 512, 16), "arg_K": (2, 2, 512, 16), "arg_V": (2, 2, 512, 16)}, True),
        ({"arg_V": (1024, 128)}, True),  # a fused QKV projection
        ({"arg_Q": (2, 4, 512, 16), "arg_V": (1024, 64)}, False),  # a fused KV projection hides the keys' length
    ],
)
def test_a_flex_launch_gives_shapes_and_density_also_when_inputs_share_a_buffer(inputs, readable):
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    mask = flex.create_block_mask(lambda batch, head, row, column: row >= column, None, None, 512, 512, device="cpu")
    arguments = {name: torch.empty(shape) for name, shape in {**inputs, "arg_LSE": (2, 4, 512)}.items()}
    arguments.update(arg_KV_NUM_BLKS=mask.kv_num_blocks, arg_FULL_KV_NUM_BLKS=mask.full_kv_num_blocks)
    call = flex_call(arguments, {"QK_HEAD_DIM": 16, "SPARSE_KV_BLOCK_SIZE": 128, "GQA_SHARED_HEADS": 2})
    assert call == (FlexCall((2, 4, 512, 16), (2, 2, 512, 16), 10 / 16) if readable else None)
