"""Habits that the whole package shares, and that know nothing of any model."""
