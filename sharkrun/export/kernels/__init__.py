"""Generates each fused op's kernel as MLIR. Pure Python: no torch and no compiler is called."""
