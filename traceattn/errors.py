"""The error that users are meant to see."""

INTERRUPTED = 130  # the exit status that a shell reports for Ctrl-C


class TraceError(Exception):
    """Unusable input, or a recording that cannot be made. The message names the cause and the remedy."""
