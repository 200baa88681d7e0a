"""Matching, demangling and shortening names."""

import re
import string
from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paper import FLASH_FORWARD, GEMM, Paper, codes

from traceattn.attention.implementations import IMPLEMENTATIONS
from traceattn.attention.kernel_names import may_match, role_of, short_name
from traceattn.attention.regions import known_ops

PARTS = ("forward", "backward", "before_forward", "after_forward", "before_backward", "after_backward")
FA4 = "kernel_cutlass_kernel_flash_attncuteflash_fwd_sm100{}_object_at__tensor"


def examples(pattern):
    return st.from_regex(
        re.compile(pattern, re.ASCII), fullmatch=True, alphabet=string.ascii_letters + "0123456789_:.<"
    )


@pytest.mark.parametrize("row", IMPLEMENTATIONS, ids=lambda row: row.backend)
@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.data())
def test_every_row_of_the_table_can_match(row, data):
    for pattern in filter(None, (getattr(row, part) for part in PARTS)):
        name = data.draw(examples(pattern))
        assert may_match(pattern, name)
        assert role_of(name) is not None
    for op in row.ops:
        assert (row, op) in known_ops(data.draw(examples(op.name)))


@pytest.mark.parametrize(
    ("pattern", "name"),
    [(r"abc?|x(y|z)+w", "ab"), (r"(a|b)", "b"), (r"ab{0,2}\d", "a1"), (r"[|(]q", "(q"), (r"(?i)abc", "ABC")],
)
def test_the_prefilter_lets_through_whatever_matches(pattern, name):
    assert re.search(pattern, name)
    assert may_match(pattern, name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sage_fwd", ("sage-attention", "forward")),
        ("sage_fwd_mxfp4", ("sage-attention", "forward")),
        ("sage_attn_bwd", ("sage-attention", "backward")),
        ("message_fwd", None),
        ("sage_conv_fwd", None),
        (FA4.format("FlashAttentionMLAForward1CtaKb64Sm100"), ("flash-attn-4", "forward")),
        (FA4.format("FlashAttentionSparseMLABackwardSm100"), ("flash-attn-4", "backward")),
        (FA4.format("dQdQvGemmKernel"), ("flash-attn-4", "backward")),
        ("_ZN13pytorch_flash16flash_fwd_kernelILi64EEEvi", ("sdpa-flash", "forward")),
    ],
)
def test_whose_kernel(name, expected):
    role = role_of(name)
    assert (role and (role.implementation.backend, role.phase)) == expected


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("_ZN5aiter10norm_quantIDF16bLi256EEEvPT_", "aiter::norm_quant"),
        ("std::enable_if<!(false), void>::type internal::gemvx::kernel<int, 7>(P)", "internal::gemvx::kernel"),
        ("std::enable_if<((8)>(0))&&a<b>::c, void>::type vllm::norm<float, 8>(float*)", "vllm::norm"),
        ("_ZN2ck12_GLOBAL__N_16kernelINS_4Gemm", "ck::kernel"),  # cut short
        ("_Z", "_Z"),
        ("_Zé\ud800", "_Zé\ud800"),
    ],
)
def test_short_names(name, short):
    assert short_name(name) == short


def test_a_name_that_doubles_at_each_level_is_not_expanded():
    levels = (string.digits + string.ascii_uppercase)[:24]
    assert short_name(reduce(lambda name, last: f"{name}S_IS{last}_S{last}_E", levels, "_Z1f1AIiiE")) == "f"


def called(op, *arguments, kernel):
    return Paper().step(0, 20).op(op, 0, 10, *arguments).launch(kernel, 2, 10, 1000).figures()["attention"]["calls"][0]


DENSE, TOKENS, OFFSETS = [2, 1000, 8, 64], [2000, 8, 64], [3]
LENGTHS = [None, None, 1000, 1000]  # seqused and max_seqlen


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("FlashAttnFunc", [*[DENSE] * 3, None, True, None, None, 0.0]),
        ("FlashAttnFunc", [*[DENSE] * 3, None, None, None, True, None]),
        ("FlashAttnVarlenFunc", [*[TOKENS] * 3, *[OFFSETS] * 2, *LENGTHS, None, None, True, None, None, 0.0]),
        ("FlashAttnVarlenFunc", [*[TOKENS] * 3, None, *[OFFSETS] * 2, *LENGTHS, *[None] * 4, True]),
    ],
)  # fmt: skip
def test_flash_attention_4_is_causal_in_early_and_late_betas_and_its_rate_is_a_range(op, arguments):
    call = called(op, *arguments, kernel=FA4.format("FlashAttentionForwardSm100"))
    assert (call["shape"]["causal"], call["tflops"], call["tflops_high"]) == (True, None, pytest.approx(2.048))


def test_mlas_second_query_counts_toward_the_head_dim():
    latent = [2, 1000, 8, 512]
    arguments = (DENSE, DENSE, latent, latent, None, None, False)
    shape = called("FlashAttnFunc", *arguments, kernel=FA4.format("FlashAttentionMLAForwardSm100"))["shape"]
    assert (shape["head_dim"], shape["v_head_dim"]) == (576, 512)


def test_the_hub_build_of_flash_attention_3():
    call = called(
        "_flash_attn3_cuda_373a45c::fwd", *[DENSE] * 3, *[None] * 21, True, kernel="flash::FlashAttnFwdSm90<>"
    )
    assert (call["backend"], call["evidence"], call["tflops"]) == ("flash-attn-3", "ops", pytest.approx(2.048))


@pytest.mark.parametrize(
    ("kernel", "op", "attention_us", "doubted"),
    [
        ("mixer", "mylib::mix", 10, True),
        ("mixer", "mylib::mix", 600, False),
        ("mixer", "aten::fft", 10, False),
        ("moe_kernel", "mylib::mix", 10, False),
    ],
)
def test_a_large_unclassified_kernel_beside_little_attention_is_a_doubt(kernel, op, attention_us, doubted):
    paper = Paper().step(0, 100).sdpa(0, 10, attention_us, kernel=FLASH_FORWARD).launch(GEMM, 20, 700, 1000)
    figures = paper.op(op, 30, 10).launch(kernel, 32, 1700, 500).figures()
    assert ("unclassified-kernel" in codes(figures)) == doubted
