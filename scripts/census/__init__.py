"""Exports a small random model of every causal type in transformers, through its own code."""
