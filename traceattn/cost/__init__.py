"""GPUs, and what an op of a given shape and dtype costs on one."""
