"""The SQLite export of Nsight Systems, read into the same columns as a trace of torch.profiler."""
