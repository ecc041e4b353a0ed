"""Bundles, devices and the runner: everything between a planned task and the compiled module."""
