"""Weight formats, and the archive that stores them.

    registry    the formats by name; it needs no torch, so that the command line can list them
    formats     which format each matrix of a model gets
    base        `WeightFormat`, the interface that packing and the kernels use
    floats      f32, f16 and bf16
    quantise    `QuantisedFormat`: small integer codes, with a scale for each block
    numbers     the types of those scales
    readers     the pieces of kernel that read codes and scales
    uniform     q8, q4, and GGUF's other types of evenly spaced codes
    tables      GGUF's IQ4 types, of which `--weights q4` rounds to one
    scaled      FP8, MXFP4, NVFP4 and the integers of AWQ, GPTQ and compressed-tensors
    gptq        rounding that is guided by a matrix's inputs
    packing     `Matrix`: a matrix cut into tiles, each stored in the matrix's format
    archive     the .irpa file
    mapping     maps that file, and releases the pages that have been used

Code outside this package asks a format what it needs, and never compares its name.
docs/adding-a-weight-format.md has a worked example.
"""
