"""Linking the events: op tree, launch to device work, backward to forward, steps. Knows nothing of attention."""
