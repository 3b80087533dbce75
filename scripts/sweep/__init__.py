"""Holds tiny models of every family against transformers. `python -m scripts.sweep` runs it."""
