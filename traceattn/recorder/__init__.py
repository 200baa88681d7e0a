"""Runs steps under the profiler, the demo and the backend benchmark. The only package that imports torch.

Importing the package itself, `options`, `ranks`, `script.runner` or `bench.names` does not load torch.
"""

from traceattn.recorder.ranks import rank, world_size

__all__ = ["rank", "world_size"]
