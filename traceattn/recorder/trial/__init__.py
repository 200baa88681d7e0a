"""Applies fixes inside an unedited script, and watches its losses, batches and masks.

Importing the package itself, `heartbeat` or `running` does not load torch.
"""
