"""Real autograd graphs, from torch's own profiler."""

from functools import partial

import pytest
from paper import codes

import traceattn

torch = pytest.importorskip("torch")
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

BATCH, HEADS, LENGTH, HEAD_DIM = 2, 4, 24, 8
WIDTH = HEADS * HEAD_DIM
HIDDEN = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)


def with_matmul(q, k, v):
    scores = (q @ k.transpose(-2, -1) / 8).masked_fill(HIDDEN, -1e9)
    return functional.dropout(scores.softmax(-1), 0.1) @ v


def with_einsum(q, k, v):
    return torch.einsum("bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", q * 0.3, k).softmax(-1), v)


def with_baddbmm(q, k, v):
    q, k, v = (tensor.flatten(0, 1) for tensor in (q, k, v))
    scores = torch.baddbmm(torch.zeros(LENGTH, LENGTH), q, k.mT, alpha=0.3)
    return torch.bmm(functional.softmax(scores, -1), v).unflatten(0, (BATCH, HEADS))


def with_softcap(q, k, v):
    scores = torch.tanh(q @ k.mT / 30) * 30 + HIDDEN.float()
    return functional.softmax(scores, -1, dtype=torch.float32).to(q.dtype) @ v


def with_math(q, k, v):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return functional.scaled_dot_product_attention(q, k, v)


def block(attend):
    project, mix = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(WIDTH, WIDTH)

    def forward(x):
        q, k, v = project(x).view(BATCH, LENGTH, 3, HEADS, HEAD_DIM).permute(2, 0, 3, 1, 4)
        return mix(attend(q, k, v).transpose(1, 2).flatten(2))

    return forward


def profiled(forward, shapes=True):
    x = torch.randn(BATCH, LENGTH, WIDTH, requires_grad=True)
    with torch.profiler.profile(record_shapes=shapes) as profile:
        forward(x).sum().backward()
    return traceattn.load(profile)


def products(report):
    """How many matrix products were counted as attention in each phase. Projections would be mm or addmm."""
    rows = report.kernels.query("category == 'attention'")
    assert not rows.kernel.isin(["aten::mm", "aten::addmm"]).any()
    ops = report.ops.query("attention and op in ['aten::matmul', 'aten::einsum', 'aten::bmm', 'aten::baddbmm']")
    return len(ops.query("not backward")), len(ops.query("backward"))


@pytest.mark.parametrize("shapes", [True, False])
@pytest.mark.parametrize("attend", [with_matmul, with_einsum, with_baddbmm, with_softcap])
def test_hand_written_attention_without_its_projections(attend, shapes):
    report = profiled(block(attend), shapes)
    calls = report.attention
    assert sorted(zip(calls.backend, calls.phase, calls["count"], strict=True)) == [
        ("hand-written", "backward", 1),
        ("hand-written", "forward", 1),
    ]
    assert products(report) == (2, 4)
    assert "unfused-attention" in codes(report.to_dict())
    assert set(calls.q_len) == {LENGTH if shapes else None}


def test_the_math_backends_backward_is_found_by_sequence_numbers():
    report = profiled(block(with_math))
    assert set(report.attention.backend) == {"sdpa-math"}
    assert products(report) == (0, 4)


@pytest.mark.parametrize(("need_weights", "backend"), [(True, "hand-written"), (False, "sdpa-flash")])
def test_multihead_attention(need_weights, backend):
    module = torch.nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
    report = profiled(lambda x: module(x, x, x, need_weights=need_weights)[0])
    assert report.attention.backend.tolist() == [backend] * 2
    assert products(report) == ((2, 4) if need_weights else (0, 0))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("attend", [with_matmul, functional.scaled_dot_product_attention])
def test_recomputation_counts_as_forward_and_is_shown_apart(attend, reentrant):
    calls = profiled(partial(checkpoint, block(attend), use_reentrant=reentrant)).attention
    assert sorted(zip(calls.phase, calls.recomputed, calls["count"], strict=True)) == [
        ("backward", False, 1),
        ("forward", False, 1),
        ("forward", True, 1),
    ]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_uncompiled_flex_attention():
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    q = torch.randn(BATCH, HEADS, LENGTH, 16)
    flex.flex_attention(q, q, q)
    with torch.profiler.profile(record_shapes=True) as profile:
        flex.flex_attention(q, q, q)
    calls = traceattn.load(profile).attention
    assert (calls.backend.tolist(), calls.q_len.tolist()) == (["flex-uncompiled"], [LENGTH])


def expert_router(x):
    weights = (x @ torch.randn(WIDTH, 4)).softmax(-1).topk(2).values
    return torch.bmm(weights, x[:, :2])


def contrastive_loss(x):
    return functional.cross_entropy(x[0] @ x[1].T, torch.arange(LENGTH)) * (x @ x.mT)


@pytest.mark.parametrize("shapes", [True, False])
@pytest.mark.parametrize("forward", [expert_router, contrastive_loss])
def test_other_softmaxes_are_not_attention(forward, shapes):
    assert "no-attention" in codes(profiled(forward, shapes).to_dict())
