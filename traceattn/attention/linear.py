"""Linear attention and state-space scans. They do attention's job without its scores, so they are kept apart."""

import numpy as np

from traceattn.timeline.categories import Category
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Ints, Kind, Mask

# From the sources of flash-linear-attention and mamba_ssm, whose kernels vLLM and SGLang ship under the same names.
_CHUNKED_LAYERS = "abc|comba|dplr|gdn2?|gla|gsa|hgrn|kda|mesa|oja|precond|rwkv|simple_gla|retention|ttt"
LINEAR_KERNEL = "|".join(
    (
        r"delta_(rule|product)|gated_delta|linear_att(n|ention)|lightning_att(n|ention)|\b(fused_)?(gdn|kda)_",
        rf"\bchunk_({_CHUNKED_LAYERS})|\bchunk_[fb]wd_(kernel|mesa)|\bchunkwise_[fb]wd_kernel",
        r"\bfused_(recurrent|chunk)_|\bparallel_(simple_gla|retention|(re)?based)_",
        # The steps that the delta rules share.
        r"\bchunk_(scaled_dot|(local|global)_cumsum)|recompute_w_u|wy_repr|\bsolve_tril|\bmerge_16x16_to_",
        # Mamba 1 to 3.
        r"selective_(scan|state)_|\b_(bmm_chunk|chunk_(scan|state|cumsum)|state_passing)_|\bmamba3?_(siso|mimo)",
    )
)
# Autograd functions that hold nothing else. Mamba's fused ones hold the projections too, so they are not here.
LINEAR_OP = (
    r"^(Chunk|FusedChunk|FusedRecurrent)(\w*(Delta(Rule|Product)|LinearAttention|GLA|KDA|GDN2|GSA|HGRN|RWKV\d))"
    r"Function|^FusedRecurrentFunction|^(SelectiveScan|MambaChunkScanCombined)Fn|^_Mamba3Function"
)
# What transformers falls back to without those libraries. It runs ordinary ops, so only a stack shows it.
LINEAR_FRAME = r": (torch_(chunk|recurrent)_gated_delta_rule|mamba2?_(chunk_scan|selective_(scan|state_update)))$"


def linear_attention_work(timeline: Timeline, category: Ints) -> Mask:
    """`category` has attention filled in, so what the user calls attention is not counted twice."""
    events, work = timeline.events, timeline.work
    # Inductor names a kernel after the ops near it.
    is_linear = events.named(work.row, rf"^(?!triton_)[^<]*?({LINEAR_KERNEL})") & (events.kind[work.row] == Kind.KERNEL)
    is_linear |= timeline.ops.named(LINEAR_OP).encloses(work.place)
    if len(frames := timeline.frames.named(LINEAR_FRAME)):
        is_linear |= frames.encloses(timeline.autograd.forward_place(work.place))
    return is_linear & ~np.isin(category, (Category.ATTENTION, Category.COMMUNICATION))
