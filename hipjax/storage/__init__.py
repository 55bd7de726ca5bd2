"""Keeping fitted things in files, whatever they are."""
