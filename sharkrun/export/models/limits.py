"""The largest sizes that a config may give, and the activations that the kernels have."""

MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_HEAD_DIM = 512
MAX_STATE_DIM = 256  # Rows of a recurrent state's matrix. A GPU's thread holds a whole column.
MAX_TAPS = 16  # Of a convolution over tokens.
MAX_WIDTH = 1 << 16
MAX_VOCAB = 1 << 20  # A GPU promises only 65,535 workgroups along an axis.
MAX_EXPERTS = 1024
MAX_EXPERTS_PER_TOKEN = 16

# From transformers' names to those of `ops.Project`.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
