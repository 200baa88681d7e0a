"""A watched run, from its log: where the hours went, and how the step and the memory changed."""
