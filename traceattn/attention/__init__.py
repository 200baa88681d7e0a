"""Which device work is attention, its backend, shape and FLOPs. Implementations and GPUs are rows in tables."""
