"""What keeps a fused SDPA backend from a call."""

import pytest
from paper import Paper

from traceattn.attention.dispatch import alternatives, with_recorded_mask
from traceattn.attention.obstacles import CUDNN, EFFICIENT, FLASH, Platform, obstacles_to
from traceattn.attention.shape import AttentionMask, Shape
from traceattn.trace.formats.recording import Recorded, SdpaCall
from traceattn.trace.header import Device

H100, L4, MI300 = Device("H100", (9, 0)), Device("L4", (8, 9)), Device("MI300X")
CALL = {"batch": 2, "heads": 8, "kv_heads": 8, "q_len": 128, "kv_len": 128, "head_dim": 64, "v_head_dim": 64}
CALL |= {"dtype": "bf16", "causal": False, "masked": False, "rank": 4}
SQUARE = AttentionMask(dims=(1, 1, 128, 128), strides=(16384, 16384, 128, 1), dtype="bool")


def wide(head_dim, v_head_dim=None, **changes):
    return {"head_dim": head_dim, "v_head_dim": v_head_dim or head_dim, **changes}


@pytest.mark.parametrize(
    ("backend", "changes", "platform", "expected"),
    [
        (CUDNN, {"dropout": 0.1}, Platform(H100, (2, 11)), {}),
        (CUDNN, {"dropout": 0.1}, Platform(H100, (2, 12)), {"dropout": True}),
        (CUDNN, {"dropout": 0.1}, Platform(H100), {"dropout": False}),
        (CUDNN, {"dropout": 0.125}, Platform(H100), {}),
        (CUDNN, {"dropout": 0.125}, Platform(H100, (2, 9), (9, 13)), {"dropout": True}),
        (FLASH, {"rank": 3}, Platform(H100, (2, 13)), {"rank": True}),
        (FLASH, {"rank": 3}, Platform(H100, (2, 14)), {}),
        (FLASH, {"rank": 5}, Platform(H100, (2, 14)), {"rank": True}),
        (EFFICIENT, {"kv_heads": 2}, Platform(H100), {"grouped-heads": False}),
        (EFFICIENT, {"kv_heads": 2}, Platform(H100, (2, 14)), {}),
        (EFFICIENT, {"kv_heads": 2}, Platform(MI300, (2, 14)), {"grouped-heads": True}),
        (CUDNN, wide(256), Platform(H100, cudnn=(9, 19)), {"head-dim": True}),
        (CUDNN, wide(256), Platform(H100, cudnn=(9, 24)), {}),
        (CUDNN, wide(192, 128), Platform(H100, cudnn=(9, 19)), {}),
        (CUDNN, wide(160), Platform(H100, cudnn=(9, 24)), {"head-dim": True}),
        (CUDNN, wide(160), Platform(H100, cudnn=(9, 24), training=False), {}),
        (CUDNN, wide(256), Platform(L4), {"head-dim": True}),
        (FLASH, wide(224), Platform(L4), {"head-dim": True}),
        (FLASH, wide(224), Platform(L4, training=False), {}),
        (FLASH, wide(256), Platform(L4), {}),
        (FLASH, wide(256, dropout=0.1), Platform(L4), {"head-dim": True}),
        (FLASH, wide(512), Platform(H100), {"head-dim": True}),
        (FLASH, wide(512), Platform(MI300, (2, 9)), {}),
    ],
)
def test_rules_follow_the_versions_and_say_may_where_those_are_unknown(backend, changes, platform, expected):
    obstacles = obstacles_to(backend, Shape(**CALL | changes), platform)
    assert {obstacle.code: obstacle.certain for obstacle in obstacles} == expected
    assert all(("may" in obstacle.reason) != obstacle.certain for obstacle in obstacles)


def test_a_permuted_bias_is_read_from_the_trace_and_is_all_that_keeps_efficient_out():
    q, strides = [2, 8, 128, 64], [65536, 64, 512, 1]
    paper = Paper().step(0, 10)
    paper.op("aten::_scaled_dot_product_attention_math", 0, 8, q, q, q, [1, 8, 128, 128], 0.0, False, None, 1.0)
    paper.events[-1]["args"]["Input Strides"] = [strides] * 3 + [[8, 1, 1024, 8]]
    (call,) = paper.launch("softmax_warp_forward", 2, 10, 10).load()._summary.attention.calls
    assert (call.shape.scale, call.shape.strides) == (1.0, (tuple(strides),) * 3)
    assert (call.shape.mask.dtype, call.shape.mask.may_be_causal) == ("bf16", False)
    cudnn, flash, efficient = call.alternatives
    assert efficient.can_run_without("mask-stride")
    assert (efficient.status, efficient.remedy) == ("ruled-out", "call .contiguous() on the mask")
    assert (flash.can_run_without("mask-stride"), flash.remedy) == (False, None)
    # In training the bias may need a gradient, which cuDNN refuses.
    in_training = alternatives(call.backend, call.shape, Platform(H100, training=True), None)[0]
    assert (cudnn.can_run_without("mask-stride"), in_training.can_run_without("mask-stride")) == (True, None)


@pytest.mark.parametrize(("device", "advised"), [(H100, [CUDNN]), (L4, [])])
def test_only_a_faster_backend_has_a_remedy(device, advised):
    options = alternatives(FLASH, Shape(**CALL), Platform(device), None)
    assert [option.backend for option in options if option.remedy] == advised
    assert all(option.can_run_without() for option in options)


def recording(*kinds, refused=None):
    sizes = (2, 8, 128, 64)
    enabled = (CUDNN, FLASH, EFFICIENT)
    return Recorded(
        1, sdpa=tuple(SdpaCall(sizes, sizes, "bf16", False, True, enabled, refused or {}, mask=kind) for kind in kinds)
    )


@pytest.mark.parametrize(
    ("kinds", "kind"), [(["causal"], "causal"), (["padding"], "padding"), (["causal", "padding"], None), ([], None)]
)
def test_a_mask_has_a_kind_if_the_recorder_saw_just_one(kinds, kind):
    mask = with_recorded_mask(Shape(**CALL | {"masked": True}, mask=SQUARE), recording(*kinds)).mask
    assert (mask.kind, mask.may_be_causal) == (kind, kind != "padding")


def test_torchs_own_answer_overrules_the_rules():
    shape = Shape(**CALL | {"masked": True, "dropout": 0.1}, mask=SQUARE)
    accepted = alternatives(EFFICIENT, shape, Platform(H100), recording(None))[0]
    refused = alternatives(EFFICIENT, shape, Platform(H100), recording(None, refused={CUDNN: "Not deterministic."}))[0]
    assert (accepted.can_run_without(), refused.status, refused.reason) == (True, "ruled-out", "Not deterministic.")
