"""Why a step is slow, and what would help. Each file of `known` is one cause, and `cause.py` says what it holds."""
