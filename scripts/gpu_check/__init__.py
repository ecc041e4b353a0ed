"""Checks and times the GPU kernels on a machine that has a card, torch and no network."""
