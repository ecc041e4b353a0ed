"""Counts what the CUDA kernels do at real sizes, on the emulated card. See docs/gpu-counts.md."""
