"""The order in which every GPU matmul adds up its products.

The inputs (K) are cut into slices. Each slice is summed from zero by the same matrix instructions,
and the slices' sums are added in order. A kernel may give the slices to different waves or
workgroups, or take them one after another, and a row still gets the same bits.

A slice is a whole number of steps. In a step, each thread of a wave takes 16 inputs: a run of
the weight format. But on NVIDIA, 16-bit floats are interleaved: a thread takes two of every 8
inputs, which is how their stored form reaches its registers with no shuffling.
"""

from sharkrun.export.compiler.targets import Target
from sharkrun.export.kernels.dsl.values import Size, ceil_div
from sharkrun.export.kernels.gpu.matrix import choose
from sharkrun.export.weights.base import RUN
from sharkrun.export.weights.packing import Matrix

ENOUGH_WORKGROUPS = 128  # To fill a large card.


class Slices:
    """A matrix's slices on a target, and the size of a row of operands, in 32-bit words."""

    def __init__(self, matrix: Matrix, target: Target) -> None:
        self.instruction, self.dtype = choose(target, matrix.format.gpu_dtype)
        self.uses_cuda_tensor_cores = target.has_cuda_tensor_cores and self.dtype != "f32"
        self.is_interleaved = self.uses_cuda_tensor_cores and matrix.format.bits == 16
        # In inputs: from one thread's first word to the next thread's, and to its own next word.
        per_word = 1 if self.dtype == "f32" else 2
        self.part_stride, self.word_stride = (2, 8) if self.is_interleaved else (RUN, per_word)
        self.step_inputs = RUN * self.instruction.num_parts
        # A workgroup of `stream` has a wave for each slice. Slices cost the GEMM time, so a matrix
        # that fills the card with its outputs alone gets fewer. Unpacking takes more waves.
        enough_pairs = ENOUGH_WORKGROUPS if self.is_interleaved else 4 * ENOUGH_WORKGROUPS
        is_wide = self.uses_cuda_tensor_cores and matrix.num_pairs >= enough_pairs
        self.threads = 128 if is_wide else 256
        num_waves = self.threads // self.instruction.wave
        steps_needed = ceil_div(matrix.inputs, self.step_inputs)
        self.steps_per_slice = ceil_div(steps_needed, num_waves)
        self.count = ceil_div(steps_needed, self.steps_per_slice)
        self.num_steps = self.count * self.steps_per_slice
        # Spare waves run too, on zeros.
        self.max_inputs = num_waves * self.steps_per_slice * self.step_inputs

        self.step_words = self.step_inputs // per_word
        self.operand_words = self.num_steps * self.step_words
        # A prepared row's scale follows its operands. It takes a whole step, to keep rows aligned.
        self.row_words = self.operand_words + (self.step_words if self.dtype == "f16" else 0)

    def input_of(self, part: Size, word: Size) -> Size:
        """Returns where in a step the inputs of a thread's word start."""
        return part * self.part_stride + word * self.word_stride
