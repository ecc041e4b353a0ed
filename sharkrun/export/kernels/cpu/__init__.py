"""Kernels for CPUs. They compute on 16 lanes whatever the register width, so that every
instruction set with fused multiply-add gives the same bits."""
