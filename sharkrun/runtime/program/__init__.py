"""Loads a VMFB, records its steps, and submits them, as an engine on CUDA does with its graphs.

From the top down:

    model          `Model.launch`: packs a task's rows, and submits the recording for their shape
    batch          writes the rows into the integer tables that the kernels read
    image_tables   adds those for a model with a vision tower
    tower          runs that tower's stages, between steps
    steps          keeps a recording for each shape: upload, kernels, download
    recording      stands in for IREE while the VMFB runs once, and keeps its command buffers
    workspace      the activations' memory, which all the recordings share
    module         loads the VMFB, with some of its calls to IREE redirected to us
    weight_upload  copies the weights to a GPU during that load
    hal            the few functions of IREE that its Python bindings lack
"""
