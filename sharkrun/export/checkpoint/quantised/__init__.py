"""Reads quantised safetensors checkpoints: FP8, MXFP4, NVFP4, AWQ, GPTQ and compressed-tensors.

schemes    checks a `quantization_config`, before any weights are downloaded
layer      one linear layer's stored tensors, and the checks that they agree
floats     layers of 8-bit and 4-bit floats
integers   layers of 4-bit and 8-bit integers
matrices   presents each such layer as one matrix, `NAME.weight`, and says what became of them
"""
