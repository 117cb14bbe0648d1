"""Selects, verifies and runs a back end for inference, for a user's `step` and for the update."""
