"""The error that users are meant to see."""


class TraceError(Exception):
    """Unusable input, or a recording that cannot be made. The message names the cause and the remedy."""
