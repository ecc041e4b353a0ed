"""Simple kernels for GPUs. They use shared memory and barriers, and no subgroup operation."""
