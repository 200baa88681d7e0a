"""The names of the benchmark's backends."""

BACKENDS = (
    "sdpa-default",
    "sdpa-flash",
    "sdpa-cudnn",
    "sdpa-efficient",
    "sdpa-math",
    "sdpa-compiled",
    "sdpa-varlen",
    "flex",
    *(f"flash-attn-{version}{form}" for version in (2, 3, 4) for form in ("", "-packed", "-varlen")),
)
