"""Changes a matrix, before it is rounded, so that it makes up for the errors of earlier layers.

Those layers are rounded already, so the matrix's inputs X are not quite the float model's. Given
the outputs T that would put the model back on course, ridge regression finds the change C that
minimises |X (W + C).T - T|^2 + ridge * |C|^2.
"""

import torch
from torch import Tensor

_MIN_RIDGE = 0.3  # As a share of the mean diagonal of X.T @ X. With less, the fit follows noise.
_RIDGE_PER_INPUT = 0.6  # The share is also at least this, times width / num_tokens.


def corrected(weight: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
    """Takes [outputs, inputs], [tokens, inputs] and [tokens, outputs]."""
    num_tokens, width = inputs.shape
    largest = inputs.abs().max()
    errors = (targets - inputs @ weight.T) / largest
    if not errors.isfinite().all():  # The inputs are all zero, or some have overflowed.
        return weight
    x = inputs / largest
    ridge = x.square().sum() / width * max(_MIN_RIDGE, _RIDGE_PER_INPUT * width / num_tokens)
    # The two forms are equal. Each solves the smaller system.
    if width <= num_tokens:
        return weight + _solve(x.T @ x, ridge, x.T @ errors).T
    return weight + _solve(x @ x.T, ridge, errors).T @ x


def _solve(gram: Tensor, ridge: Tensor, right_side: Tensor) -> Tensor:
    gram.diagonal().add_(ridge)
    return torch.cholesky_solve(right_side, torch.linalg.cholesky(gram))
