"""Kernels for GPUs. Threads share data through workgroup memory or the matrix instruction, and
use no other subgroup operation."""
