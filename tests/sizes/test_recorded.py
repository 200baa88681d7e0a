"""Recordings on the CPU, whose predictions are held against a second recording at the other size."""

import msgspec
import pytest

import traceattn
from traceattn.api.report import study_of
from traceattn.trace.formats.recording import PaddedBatch

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from traceattn.recorder.attribution import allocations  # noqa: E402

WIDTH, VOCABULARY = 64, 128  # the length is the width, and a batch has as many tokens as a weight has rows
QUICK = {"skip": 1, "timed": 2, "wait": 0, "warmup": 1, "active": 1}


class Model(nn.Module):
    def __init__(self, *, by_hand=True, recompute=False, padding_idx=None):
        super().__init__()
        self.by_hand, self.recompute = by_hand, recompute
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH, padding_idx), nn.Linear(WIDTH, VOCABULARY)
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(3))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def block(self, qkv, x):
        q, k, v = qkv(x).unflatten(-1, (3, 8, -1)).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.mT).softmax(-1) @ v if self.by_hand else nn.functional.scaled_dot_product_attention(q, k, v)
        return x + self.mlp(mixed.transpose(1, 2).flatten(2))

    def forward(self, tokens, attention_mask=None):
        x = self.embed(tokens)
        for qkv in self.qkv:
            x = checkpoint(self.block, qkv, x, use_reentrant=False) if self.recompute else self.block(qkv, x)
        return self.head(x)


def record(*, batch=4, length=WIDTH, passes=1, real=None, shown_by=None, memory=False, device="cpu", **options):
    torch.manual_seed(0)
    model = Model(padding_idx=0 if shown_by == "token" else None, **options).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    is_real = (torch.arange(length) < torch.tensor(real or [length] * batch)[:, None]).to(device)
    tokens = torch.randint(1, VOCABULARY, (batch, length), device=device) * is_real
    targets = tokens.masked_fill(~is_real, -100) if shown_by == "targets" else tokens
    mask = is_real.long() if shown_by == "mask" else None

    def step():
        for _ in range(passes):
            nn.functional.cross_entropy(model(tokens, attention_mask=mask).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return traceattn.record(step, memory=memory, **QUICK)


def seen_peak_mb(report):
    """Of the step's own tensors. The whole peak has every other tensor of this process too."""
    found = study_of(report).allocations
    return found.total_bytes[found.peak] / 1e6


def assert_predicts_peak(report, scenario, other, tolerance):
    more_mb = report.what_if(scenario).peak_memory_mb - report.to_dict()["memory"]["peak_mb"]
    assert seen_peak_mb(report) + more_mb == pytest.approx(seen_peak_mb(other), rel=tolerance)


def assert_trimming_keeps_the_peak(report, longest):
    """Some batch of the run may still have the full length."""
    peak_mb = report.to_dict()["memory"]["peak_mb"]
    assert report.what_if("trim-padding").peak_memory_mb == pytest.approx(peak_mb)
    assert report.what_if(length=longest).peak_memory_mb < peak_mb


@pytest.fixture(scope="module")
def base():
    return record()


def events_of(report):
    """What happens between two ops is placed at the end of the first, and so may lie in another phase."""
    return report.memory[["size_mb", "op", "in_attention"]].astype(str).values.tolist()


def test_a_recording_has_the_allocations_that_the_profiler_would_see(base):
    assert not len(study_of(base).timeline.events.allocations)
    assert events_of(base) == events_of(record(memory=True))


def test_frees_outside_ops_are_found_though_torchs_tree_lacks_them_on_a_gpu(base, monkeypatch):
    whole = allocations._memory_events

    def as_on_a_gpu(profile, roots, *, on_gpu):
        events = whole(profile, [root for root in roots if root.name != "[memory]"], on_gpu=on_gpu)
        assert sum(event.address is None for event in events) > 10
        return events

    monkeypatch.setattr(allocations, "_memory_events", as_on_a_gpu)
    report = record()
    assert (
        report.memory.allocated_mb.diff().round(6).tolist()[1:] == base.memory.allocated_mb.diff().round(6).tolist()[1:]
    )
    assert report.to_dict()["memory"]["attention_mb"] == base.to_dict()["memory"]["attention_mb"]


@pytest.mark.parametrize(
    ("scenario", "settings", "tolerance"),
    [
        ("batch=3x", {"batch": 12}, 0.01),
        ("length=192", {"length": 192}, 0.01),
        ("batch=2,length=2x", {"batch": 2, "length": 128}, 0.01),
        ("sdpa,length=2x", {"by_hand": False, "length": 128}, 0.15),
    ],
)
def test_the_peak_at_another_size(base, scenario, settings, tolerance):
    assert_predicts_peak(base, scenario, record(**settings), tolerance)


@pytest.mark.gpu
def test_the_peak_on_a_gpu_and_whether_it_fits():
    report = record(batch=64, length=128, real=[40] * 64, shown_by="mask", device="cuda")
    assert_trimming_keeps_the_peak(report, 40)
    for scenario, settings in (
        ("batch=3x", {"batch": 192, "length": 128}),
        ("length=4x", {"batch": 64, "length": 512}),
    ):
        assert_predicts_peak(report, scenario, record(**settings, device="cuda"), 0.05)
        assert report.what_if(scenario).fits is True
    assert report.what_if(length="64x").fits is False  # each layer's scores take 137 GB


def test_the_peak_without_checkpointing(base):
    assert_predicts_peak(record(recompute=True), "no-recompute", base, 0.1)


def test_merged_passes(base):
    report = record(batch=1, passes=4)
    assert report.to_dict()["throughput"]["passes_per_step"] == 4
    assert_predicts_peak(report, "micro-batch=4x", base, 0.03)
    assert "only by 2x, 4x" in report.what_if(micro_batch="3x").note


@pytest.mark.parametrize("shown_by", ["mask", "token", "targets"])
def test_padding_is_counted_and_trimming_is_advised(shown_by):
    report = record(length=128, real=[8, 32, 16, 8], shown_by=shown_by)
    assert study_of(report).timeline.trace.header.recording.padding == (PaddedBatch(128, (8, 32, 16, 8)),)
    (advice,) = [one for one in report.findings if one.fix == "trim-padding"]
    assert (advice.kind, advice.title) == ("advice", "Pad each batch to its longest sequence, 32 tokens, not to 128")
    assert "88% of the tokens" in advice.text
    assert report.what_if("trim-padding").step_ms == report.what_if(length=32).step_ms
    assert_trimming_keeps_the_peak(report, 32)


def test_a_batch_that_its_longest_sequence_fills_is_left_alone(base):
    for report in (base, record(real=[8, WIDTH, 16, 8], shown_by="mask")):
        assert "trim-padding" not in [one.fix for one in report.findings]


def test_an_archive_keeps_the_allocations_and_no_addresses(base, tmp_path):
    shared = traceattn.load(traceattn.share(base, output=tmp_path / "shared.zip"))
    assert shared.what_if(batch="2x").peak_memory_mb == base.what_if(batch="2x").peak_memory_mb
    stored = study_of(shared).timeline.trace.header.recording.allocations
    assert max(stored.blocks) < len(stored.sizes)


@pytest.mark.parametrize("damage", [{"edges": ()}, {"before_bytes": -1}, {"op_ids": None}, {"sizes": 2**70}])
def test_damaged_allocations_are_ignored(base, damage):
    from dataclasses import replace

    from traceattn.replay.settings import Settings
    from traceattn.replay.study import Study

    trace = study_of(base).timeline.trace
    stored = trace.header.recording.allocations
    count = len(stored.sizes)
    damage = {name: {None: (-1,) * count, 2**70: (2**70,) * count}.get(value, value) for name, value in damage.items()}
    recording = msgspec.structs.replace(trace.header.recording, allocations=msgspec.structs.replace(stored, **damage))
    assert Study(replace(trace, header=replace(trace.header, recording=recording)), Settings()).allocations is None
