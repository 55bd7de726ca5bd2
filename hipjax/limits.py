"""Limits on what a file may claim. Each is a default that the caller can raise."""

MAX_PIXELS = 2**28
"""The most pixels read at once. Where there are more than three bands, three count as one pixel."""

MAX_MODEL_BYTES = 2**30
"""The most that the arrays of a model file may unpack to."""
