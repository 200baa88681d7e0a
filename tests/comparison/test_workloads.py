"""Which runs do the same work."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from paper import codes
from runs import cudnn, dense, matmul, run, steady, varlen

import traceattn


def main_reason(base, new):
    return traceattn.compare(base.load(), new.load()).reasons[0].code


def drawn(*lengths, batch=8, slowdown=1):
    """Attention takes the square of the length, and the matmul the length."""
    return run(
        *(
            [dense(slowdown * length**2 // 100, batch, length), matmul(10 * length, [batch * length, 32], [32, 16])]
            for length in lengths
        )
    )


PADDED = steady(dense(4000, masked=True), matmul(2000))


@pytest.mark.parametrize(
    "unpadded",
    [
        steady(varlen(1000, tokens=2500), matmul(2000)),
        steady(varlen(1000, tokens=2500, longest=480), matmul(2000)),
        steady(dense(500, 4, 512), dense(500, 4, 100), matmul(2000)),
        run(*([dense(1000, 8, length, masked=True), matmul(2000)] for length in (300, 410, 350))),
    ],
    ids=["varlen", "padded beyond the longest", "a call per length", "padded to each batch's longest"],
)
def test_a_padded_batch_is_the_same_work_unpadded(unpadded):
    assert main_reason(PADDED, unpadded) == "faster"
    assert main_reason(unpadded, PADDED) == "attention-slower"


@pytest.mark.parametrize(
    "other",
    [
        [varlen(1000, tokens=1200, batch=4)],
        [varlen(1000, tokens=3000, longest=900)],
        [varlen(1000, tokens=2048, longest=256)],
        [dense(1000, length=256, masked=True)],
        [dense(4000, masked=True)] * 2,
    ],
    ids=["fewer sequences", "longer sequences", "all half as long", "dense and shorter", "more layers"],
)
def test_padding_does_not_excuse_other_work(other):
    assert main_reason(PADDED, steady(*other, matmul(2000))) == "different-workload"


def test_lengths_from_one_distribution_are_the_same_work():
    comparison = traceattn.compare(drawn(300, 420, 350).load(), drawn(440, 380, 500).load())
    assert comparison.reasons[0].code == "same-kernel"
    assert "same-work" in codes(comparison.to_dict())
    assert "or the noise of" in comparison.fail_if_slower(5)


@pytest.mark.parametrize("other", [drawn(1900, 2020, 1950), drawn(300, 420, 350, batch=12)], ids=["longer", "batch"])
def test_another_distribution_is_other_work(other):
    assert main_reason(drawn(300, 420, 350), other) == "different-workload"


def test_one_seed_leaves_no_room_for_luck():
    comparison = traceattn.compare(drawn(300, 420, 350).load(), drawn(300, 420, 350, slowdown=1.5).load())
    with pytest.raises(AssertionError, match="device time"):
        comparison.fail_if_slower(5)


@given(st.lists(st.integers(200, 800), min_size=6, max_size=12, unique=True))
def test_lengths_that_interleave_are_compared(lengths):
    lengths.sort()
    assert main_reason(drawn(*lengths[::2]), drawn(*lengths[1::2])) != "different-workload"


def test_a_report_saved_with_a_row_for_each_length_still_compares(tmp_path):
    saved = drawn(300, 420, 360).figures()
    (row,) = saved["attention"]["calls"]
    saved["attention"]["calls"] = [
        row | {"count": 1 / 3, "shape": row["shape"] | {"q_len": length, "kv_len": length, "ranges": []}}
        for length in (300, 420, 360)
    ]
    (tmp_path / "old.json").write_text(json.dumps(saved))
    reasons = [
        traceattn.compare(tmp_path / "old.json", drawn(*lengths).load()).reasons[0].code
        for lengths in ((440, 380, 330), (1900, 2020, 1950))
    ]
    assert reasons == ["same-kernel", "different-workload"]


def test_without_attention_the_matmuls_tell_models_apart():
    small, large = (steady(matmul(1000, [rows, 32], [32, 16])) for rows in (64, 512))
    assert [main_reason(small, other) for other in (small, large)] == ["no-attention", "different-workload"]


def test_convolutional_models_that_share_some_layers_are_still_other_work():
    def convolution(device_us, channels):
        return matmul(device_us, [8, 64, 56, 56], [channels, 64, 3, 3], name="aten::conv2d")

    small = steady(convolution(1000, 64), convolution(200, 128))
    large = steady(convolution(1000, 64), convolution(3000, 256))
    assert main_reason(large, small) == main_reason(small, large) == "different-workload"


def test_a_model_without_attention_is_other_work_unless_its_matmuls_are_the_same():
    assert main_reason(steady(dense(1000)), steady(matmul(1000))) == "different-workload"
    assert main_reason(steady(dense(1000), matmul(1000)), steady(matmul(1000))) != "different-workload"


def test_inference_is_not_training():
    training = steady(cudnn(1000), matmul(1000, name="aten::linear_backward"))
    assert (
        "only the base run has a backward pass"
        in traceattn.compare(training.load(), steady(cudnn(1000)).load()).verdict
    )
