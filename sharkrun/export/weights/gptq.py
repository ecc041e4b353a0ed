"""Rounding that is guided by a matrix's inputs: GPTQ (Frantar and others, 2022).

Plain rounding keeps each weight's error small. This keeps the error of the outputs small, for
inputs like those given. It rounds the weights of one input at a time, the most important first, and
lets the later ones make up for the errors so far.

With H = X.T @ X factored as (I + M) D (I + M).T, where M is strictly upper triangular and D is
diagonal, the best target for input i is w[i] + sum(M[j, i] * error[j] for j < i). That is GPTQ in
the form that QuIP (Chee and others, 2023) calls LDLQ, which needs no inverse. What input i's own
rounding costs is then in proportion to D[i], which weights the search for each block's scale.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sharkrun.export.weights.quantise import Quantised, Quantiser

_MAX_INPUTS = 2048  # That make up for each other. This keeps the time linear in a matrix's size.
_MAX_OUTPUTS = 8192  # At a time, which bounds the size of temporaries.
_INPUTS_AT_ONCE = 32  # That take earlier errors in one matrix product.
_MIN_DAMPING = 0.05  # As a share of H's mean diagonal. It keeps the fit from following noise.


class _Factors(NamedTuple):
    order: Tensor  # The inputs, in the order in which they are rounded.
    feedback: Tensor  # M.T, in that order.
    importance: Tensor  # D, in the inputs' own order.


class GuidedRounding:
    """Rounds any matrix that takes these inputs, [tokens, inputs]."""

    def __init__(self, format: Quantiser, inputs: Tensor) -> None:
        self._format = format
        parts = self._split(self._padded(inputs))
        self._factors = [_factor(part.nan_to_num(0, 0, 0)) for part in parts]

    def __call__(self, weight: Tensor) -> Quantised:
        """Rounds [outputs, inputs]. The result's inputs are padded to whole blocks."""
        pieces = []
        for rows in weight.split(_MAX_OUTPUTS):
            parts = zip(self._split(self._padded(rows)), self._factors, strict=True)
            rounded_parts = (self._round(part.float(), factors) for part, factors in parts)
            codes, scales = zip(*rounded_parts, strict=True)
            pieces.append(Quantised(torch.cat(codes, 1), torch.cat(scales, 1), self._format))
        rounded = self._format.stack(pieces)
        assert isinstance(rounded, Quantised)
        return rounded

    def _padded(self, rows: Tensor) -> Tensor:
        missing = -rows.shape[1] % self._format.block_size
        return pad(rows, (0, missing)) if missing else rows

    def _split(self, rows: Tensor) -> list[Tensor]:
        """Cuts the inputs into nearly equal parts, of whole blocks."""
        blocks = rows.unflatten(1, (-1, self._format.block_size))
        return [
            each.flatten(1) for each in blocks.tensor_split(-(-rows.shape[1] // _MAX_INPUTS), 1)
        ]

    def _round(self, weight: Tensor, factors: _Factors) -> tuple[Tensor, Tensor]:
        format = self._format
        blocks = weight.unflatten(1, (-1, format.block_size))
        importance = factors.importance.view(-1, format.block_size)
        scales = format.stored_scales(format.find_weighted_scales(blocks, importance)).squeeze(-1)

        # From here on, tensors are [input or block, output].
        block_scales = scales.T.float().contiguous()
        inverse_scales = block_scales.reciprocal().nan_to_num_(0, 0, 0)
        # A row holds its weights until it is rounded.
        errors = weight.T[factors.order].contiguous()
        codes = torch.empty(errors.shape, dtype=torch.int8)
        order = factors.order.tolist()
        for start in range(0, len(order), _INPUTS_AT_ONCE):
            stop = start + _INPUTS_AT_ONCE
            targets = errors[start:stop].addmm(factors.feedback[start:stop, :start], errors[:start])
            for at, target in enumerate(targets, start):
                target.addmv_(errors[start:at].T, factors.feedback[at, start:at])
                block = order[at] // format.block_size
                nearest = format.nearest_codes(target.mul_(inverse_scales[block]))
                codes[order[at]] = nearest
                errors[at].addcmul_(nearest, block_scales[block], value=-1)
        return codes.T, scales


def _factor(inputs: Tensor) -> _Factors:
    num_tokens, width = inputs.shape
    inputs = inputs / inputs.abs().max().clamp(min=1e-30)
    hessian = inputs.T @ inputs
    hessian /= hessian.diagonal().mean().clamp(min=1e-30)
    hessian.diagonal().add_(max(_MIN_DAMPING, 0.1 * width / num_tokens))
    # A Cholesky factor is lower triangular, so factor in the opposite order and turn it round.
    ascending = hessian.diagonal().argsort(stable=True)
    upper = torch.linalg.cholesky(hessian[ascending][:, ascending]).flip(0, 1)
    order = ascending.flip(0)
    importance = torch.empty(width).index_put_((order,), upper.diagonal().square())
    return _Factors(order, (upper / upper.diagonal()).T.contiguous(), importance)
