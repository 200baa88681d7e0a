"""Starts a script for a trial, and watches its losses, batches and masks.

Importing the package itself, `heartbeat` or `running` does not load torch.
"""
