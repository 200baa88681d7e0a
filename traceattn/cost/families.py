"""The table of ops that have a cost model. To cover another op, add its name to a row, or add a row."""

import re
from functools import lru_cache, partial
from typing import Literal, NamedTuple

from traceattn.cost import fused, indexing, products, streaming
from traceattn.cost.operands import Model
from traceattn.cost.streaming import like, pointwise, reduction

Family = Literal[
    "matmul", "convolution", "norm", "softmax", "loss", "elementwise", "reduction",
    "copy", "cast", "index", "triton", "optimizer", "none",
]  # fmt: skip
PRODUCTS: tuple[Family, ...] = ("matmul", "convolution")  # the families that arithmetic can limit, and MFU counts


class Row(NamedTuple):
    family: Family
    names: str  # separated by spaces, without `aten::` or the underscore of an op that works in place
    model: Model


_UNARY = """abs neg sign sgn exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal square sin cos tan asin acos atan
    sinh cosh tanh erf erfc erfinv lgamma digamma sigmoid logit floor ceil round trunc frac nan_to_num relu gelu silu
    mish elu celu selu leaky_relu hardtanh hardswish hardsigmoid hardshrink softshrink softplus threshold
    log_sigmoid_forward bitwise_not conj_physical tril triu"""
_BINARY = """add sub rsub mul div true_divide floor_divide remainder fmod pow atan2 hypot maximum minimum fmax fmin
    clamp_min clamp_max copysign xlogy logaddexp bitwise_and bitwise_or bitwise_xor bitwise_left_shift
    bitwise_right_shift __lshift__ __rshift__ _prelu_kernel native_dropout_backward _masked_scale
    threshold_backward gelu_backward silu_backward mish_backward sigmoid_backward tanh_backward logit_backward
    leaky_relu_backward hardtanh_backward hardswish_backward hardsigmoid_backward softplus_backward
    log_sigmoid_backward hardshrink_backward softshrink_backward"""
_FOREACH = """add sub mul div neg abs sqrt rsqrt reciprocal exp log pow sign sigmoid lerp addcdiv maximum minimum
    clamp_min clamp_max"""


def _each(pattern: str, words: str) -> str:
    return " ".join(pattern.format(word) for word in words.split())


_UPSAMPLE = _each("upsample_{}", "nearest1d nearest2d nearest3d linear1d bilinear2d bicubic2d trilinear3d") + _each(
    " _upsample_{}", "nearest_exact1d nearest_exact2d nearest_exact3d bilinear2d_aa bicubic2d_aa"
)
_PADS = _each("reflection_pad{0}d replication_pad{0}d", "1 2 3")
# Nominal FLOPs for an element: the mean, the variance, normalising, scale and shift; and about twice that backward.
_norm = partial(like, output_at=0, reads=(0,), flops_per_element=7)
_norm_backward = partial(like, output_at=1, reads=(0, 1), flops_per_element=14)

TABLE = (
    Row("matmul", "mm bmm", partial(products.matmul, out_dtype_at=2)),
    Row("matmul", "mv dot vdot _int_mm", products.matmul),
    Row("matmul", "addmm baddbmm addbmm addmv _addmm_activation", partial(products.matmul, left_at=1)),
    Row("matmul", "_scaled_mm", partial(products.matmul, out_dtype_at=6)),
    Row("matmul", "_scaled_mm_v2", partial(products.matmul, out_dtype_at=9)),
    Row("matmul", "_grouped_mm", partial(products.grouped_matmul, offsets_at=2, out_dtype_at=4)),
    Row("matmul", "_scaled_grouped_mm", partial(products.grouped_matmul, offsets_at=4, out_dtype_at=7)),
    Row("matmul", "_scaled_grouped_mm_v2", partial(products.grouped_matmul, offsets_at=8, out_dtype_at=10)),
    Row("convolution", "convolution _convolution", products.convolution),
    Row("convolution", "convolution_backward", products.convolution_backward),
    Row("norm", "native_layer_norm native_group_norm _fused_rms_norm _weight_norm_interface", _norm),
    Row("norm", "native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_elemt", _norm),
    Row("norm", "_native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update", _norm),
    Row("norm", _each("{}_backward", "native_layer_norm native_group_norm _fused_rms_norm"), _norm_backward),
    Row("norm", _each("{}_backward", "native_batch_norm cudnn_batch_norm miopen_batch_norm"), _norm_backward),
    Row("norm", "batch_norm_backward batch_norm_backward_elemt _weight_norm_interface_backward", _norm_backward),
    Row("norm", "batch_norm_stats", partial(streaming.summarise, reads=(0,))),
    Row("norm", "batch_norm_backward_reduce", partial(streaming.summarise, reads=(0, 1))),
    Row("softmax", "_softmax _log_softmax", streaming.softmax),
    Row("softmax", "_softmax_backward_data _log_softmax_backward_data", streaming.softmax_backward),
    Row("loss", "nll_loss_forward nll_loss2d_forward", partial(streaming.picked_loss, scores_at=0)),
    Row("loss", "nll_loss_backward nll_loss2d_backward", partial(streaming.picked_loss, scores_at=1)),
    # Their kernel writes a loss for each element, and an op of its own takes the mean.
    Row("loss", "mse_loss smooth_l1_loss huber_loss binary_cross_entropy", partial(pointwise, operands=2)),
    Row(
        "loss",
        _each("{}_backward", "mse_loss smooth_l1_loss huber_loss binary_cross_entropy"),
        partial(pointwise, operands=3),
    ),
    Row("elementwise", _UNARY, partial(pointwise, operands=1)),
    Row("elementwise", _BINARY, partial(pointwise, operands=2)),
    Row("elementwise", "where addcmul addcdiv lerp clamp", partial(pointwise, operands=3)),
    Row("elementwise", "elu_backward", partial(like, output_at=0, reads=(0, 5))),
    Row("elementwise", "_prelu_kernel_backward", partial(pointwise, operands=3, outputs=2)),
    Row("elementwise", "polar complex", partial(pointwise, operands=2, outputs=2)),
    Row("elementwise", "isnan isneginf isposinf signbit logical_not", partial(pointwise, operands=1, result="bool")),
    Row(
        "elementwise",
        "eq ne lt le gt ge logical_and logical_or logical_xor",
        partial(pointwise, operands=2, result="bool"),
    ),
    Row("elementwise", "masked_fill", streaming.masked_fill),
    Row("elementwise", "fill zero normal uniform bernoulli random exponential", streaming.fill),
    Row("elementwise", "arange", streaming.arange),
    Row("elementwise", "native_dropout _fused_dropout", streaming.dropout),
    Row("elementwise", "glu", streaming.gated),
    Row("elementwise", "glu_backward", partial(like, output_at=1, reads=(0, 1))),
    Row("elementwise", _UPSAMPLE, streaming.resize),
    Row("elementwise", _each("{}_backward", _UPSAMPLE), streaming.resize_backward),
    Row("reduction", "sum nansum mean prod amax amin all any var std count_nonzero", reduction),
    Row("reduction", "var_mean std_mean aminmax", partial(reduction, values=2)),
    Row("reduction", "max min", partial(reduction, indexes=1)),
    Row("reduction", "argmax argmin", partial(reduction, values=0, indexes=1)),
    Row("reduction", "linalg_vector_norm norm", partial(reduction, axes_at=2)),
    Row("reduction", "cumsum cumprod _logcumsumexp", partial(pointwise, operands=1)),
    Row("reduction", "sort", streaming.sort),
    Row("reduction", "topk", streaming.top_k),
    Row("reduction", "histc bincount nonzero", partial(streaming.summarise, reads=(0,))),
    Row("reduction", "max_pool2d_with_indices", partial(streaming.pool, axes=2, keeps_indexes=True)),
    Row("reduction", "max_pool3d_with_indices", partial(streaming.pool, axes=3, keeps_indexes=True)),
    Row("reduction", "avg_pool2d", partial(streaming.pool, axes=2, keeps_indexes=False)),
    Row("reduction", "avg_pool3d", partial(streaming.pool, axes=3, keeps_indexes=False)),
    Row("reduction", _each("_adaptive_avg_pool{0}d adaptive_max_pool{0}d", "2 3"), streaming.resize),
    Row("reduction", _each("max_pool{}d_with_indices_backward", "2 3"), partial(like, output_at=1, reads=(0, 7))),
    Row(
        "reduction",
        _each("avg_pool{0}d_backward _adaptive_avg_pool{0}d_backward", "2 3"),
        partial(like, output_at=1, reads=(0,)),
    ),
    Row("copy", "copy", streaming.copy),  # a cast where the dtypes differ
    Row("copy", "cat", streaming.concatenate),
    Row("copy", f"flip roll channel_shuffle {_PADS}", streaming.rearrange),
    Row("copy", _each("{}_backward", _PADS), partial(like, output_at=1, reads=(0,), flops_per_element=0)),
    Row("copy", "_foreach_copy", partial(fused.over_lists, reads=1, flops_per_element=0)),
    Row("index", "gather", indexing.gather),
    Row("index", "index _unsafe_index", indexing.index_by_tensors),
    Row("index", "index_select", indexing.index_select),
    Row("index", "_embedding_bag _embedding_bag_forward_only", indexing.embedding_bag),
    Row("index", "embedding_dense_backward", partial(indexing.embedding_backward, rows_at=2)),
    Row("index", "_embedding_bag_dense_backward", partial(indexing.embedding_backward, rows_at=5)),
    Row("index", "scatter index_copy index_fill", partial(indexing.scatter, accumulates=False)),
    Row("index", "scatter_add scatter_reduce index_add index_reduce", partial(indexing.scatter, accumulates=True)),
    Row("index", "_index_put_impl", indexing.index_put),
    Row("optimizer", _each("_foreach_{}", _FOREACH), fused.over_lists),
    # Adam and RMSprop pass it the gradient twice, to square it.
    Row("optimizer", "_foreach_addcmul", partial(fused.over_lists, reads=2, flops_per_element=3)),
    Row("optimizer", "_amp_foreach_non_finite_check_and_unscale", fused.over_lists),
    Row("optimizer", "_foreach_norm _foreach_max", partial(fused.over_lists, writes=0)),
    Row("optimizer", "_foreach_zero", partial(fused.over_lists, reads=0, flops_per_element=0)),
    Row("optimizer", "_fused_adam _fused_adamw", fused.fused_adam),
    Row("optimizer", "_fused_sgd", fused.fused_sgd),
    Row("optimizer", "_fused_adagrad", partial(fused.over_lists, reads=3, writes=2, flops_per_element=6)),
)
# Inductor's kernels go by a pattern. Their names list the ops that were fused.
_INDUCTOR = (
    Row(
        "matmul",
        r"triton_tem_fused(?!.*(flex|conv|grouped)).*_(add|b|badd|scaled_)?b?mm(_|$)",
        products.matmul_template,
    ),
    Row("triton", r"triton_(poi|per|red|spl|for)_|triton_(_?\d+)?$", fused.triton),
)
_BY_NAME = {f"aten::{name}": row for row in TABLE for name in row.names.split()}


@lru_cache(maxsize=4096)
def row_for(op_name: str) -> Row | None:
    row = _BY_NAME.get(op_name) or _BY_NAME.get(op_name.removesuffix("_"))
    return row or next((one for one in _INDUCTOR if re.match(one.names, op_name)), None)


def family_of(op_name: str) -> Family:
    row = row_for(op_name)
    return row.family if row else "none"
