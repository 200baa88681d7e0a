"""A model to record for users who have none at hand."""
