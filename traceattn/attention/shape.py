"""What one attention call computes."""

import msgspec


class Shape(msgspec.Struct, frozen=True, kw_only=True):
    """None means that the trace does not say."""

    batch: int | None = None  # sequences
    heads: int | None = None  # query heads; None with a batch means that the batch includes them
    kv_heads: int | None = None
    q_len: int | None = None  # the longest, where lengths vary
    kv_len: int | None = None
    head_dim: int | None = None
    v_head_dim: int | None = None
    dtype: str | None = None
    causal: bool | None = None
    causal_bottom_right: bool = False  # matters only for unequal lengths
    masked: bool | None = None  # by an explicit tensor
    dropout: float | None = None
    window: tuple[int, int] | None = None  # keys seen to the left and right; -1 for all
    sparse: bool = False  # some blocks are skipped, and the arguments do not say how many
    q_tokens: int | None = None  # set where lengths vary
    kv_tokens: int | None = None
    kernel_head_dim: int | None = None  # after padding, or the kernel's template size
    rank: int | None = None  # dimensions of the query tensor
    last_dim_contiguous: bool | None = None

    @property
    def is_varlen(self) -> bool:
        return self.q_tokens is not None

    @property
    def is_known(self) -> bool:
        return self.q_len is not None or self.is_varlen

    def filled_from(self, other: "Shape") -> "Shape":
        """With whatever is unknown here taken from `other`, except the sizes, which go together."""
        fields = ("dtype", "causal", "masked", "dropout", "window", "kernel_head_dim")
        known = {name: getattr(other, name) for name in fields if getattr(self, name) is None}
        return msgspec.structs.replace(self, **known, sparse=self.sparse or other.sparse)

    def describe(self) -> str:
        """As in `512, 6, 197, 64 fp16 causal`: batch, heads, length, head dim."""

        def pair(first: int | None, second: int | None) -> str:
            return "?" if first is None else str(first) if second in (None, first) else f"{first}/{second}"

        length = f"{self.q_tokens} tokens" if self.is_varlen else pair(self.q_len, self.kv_len)
        sizes = f"{self.batch or '?'}, {pair(self.heads, self.kv_heads)}, {length}, {pair(self.head_dim, self.v_head_dim)}"
        if not self.is_known:
            sizes = f"head dim ≤ {self.kernel_head_dim}" if self.kernel_head_dim else "unknown"
        traits = {"causal": self.causal, "mask": self.masked, f"window {self.window and self.window[0]}": self.window}
        return " ".join([sizes, *([self.dtype] if self.dtype else []), *(name for name, on in traits.items() if on)])
