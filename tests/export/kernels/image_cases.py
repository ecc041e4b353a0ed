"""More cases for `cases`: the ops that bring images into a model."""

import torch

from sharkrun.export import ops
from sharkrun.export.ops.images import AddRows, AtAxes, InsertFeatures
from tests.export.kernels.cases import SHORT_SUM_TOLERANCE, Case, i32, paged


def seeing_ahead(order, head_dim=24):
    """A row of text, and an image that crosses a span's end and is longer than the window."""
    paging = ops.Paging(2, 2, head_dim, 16, "f16", order)
    cache, rows, count = paged(paging, [(0, 5), (100, 70)], written=True)
    rows = torch.cat([rows, i32([[0], [169]])], 1)
    op = ops.Attend(paging, 4, one_token_rows=False, window=40, sees_ahead=True)
    return Case(
        op, [(torch.randn(count, 4 * head_dim) * 3, cache, rows, 1, None)], {0: 1, 1: 1, 2: 2}
    )


def image_cases(order):
    x = torch.randn(5, 300)
    places = torch.cat([torch.randint(7, (5, 4)).float(), torch.randn(5, 6)], 1)
    tokens = torch.cat([i32([[-1], [2], [0], [-1], [1]]), torch.randint(9, (5, 3)).int()], 1)
    features = torch.randn(3, 300).view(torch.int32)
    adding = x, places, torch.randn(7, 300)
    return {
        "attend_f16_ahead": seeing_ahead(order),
        "positions_of_patches": Case(AddRows(4), [adding], {0: 1, 1: 1}, SHORT_SUM_TOLERANCE),
        "positions_by_axis": Case(AtAxes(4, 3), [(tokens, torch.randn(9, 34))], {0: 1}, 0),
        "embed_images": Case(InsertFeatures(), [(x, tokens, features)], {0: 1, 1: 1, 2: 1}, 0),
    }
