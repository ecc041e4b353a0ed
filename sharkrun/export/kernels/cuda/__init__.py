"""Kernels for NVIDIA GPUs from sm_80 on. Where none applies, the one in `gpu` is used."""
