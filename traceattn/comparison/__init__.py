"""Why a step changed, or did not, between two runs."""
