"""Very many tiny symmetric matrices at once, where LAPACK would spend its time on calls.

Matrices (B, ..., K, K) are packed as (B, K (K + 1) / 2, ...): their lower triangles, column by column, before
the rest of the batch. Each step of Cholesky's elimination is then one long vector operation.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def pack_symmetric(matrices: Tensor) -> Tensor:
    """(B, ..., K, K) to (B, K (K + 1) / 2, ...)."""
    columns = matrices.movedim((-1, -2), (1, 2))
    return torch.cat([columns[:, j, j:] for j in range(columns.shape[1])], 1).contiguous()


def pack_bordered(matrix: Tensor, border: Tensor, corner: Tensor) -> Tensor:
    """[[matrix, border], [borderᵀ, corner]] from (B, ..., k) `border`; `matrix` may broadcast."""
    size = border.shape[-1]
    columns, border = matrix.expand(*border.shape, size).movedim((-1, -2), (1, 2)), border.movedim(-1, 1)
    segments = [segment for j in range(size) for segment in (columns[:, j, j:], border[:, j : j + 1])]
    return torch.cat([*segments, corner[:, None]], 1).contiguous()


def unpack_symmetric(packed: Tensor) -> Tensor:
    """(B, K (K + 1) / 2, ...) to (B, ..., K, K)."""
    size = get_matrix_size(packed)
    indices = torch.arange(size, device=packed.device)
    row = indices.maximum(indices[:, None])
    column = indices.minimum(indices[:, None])
    return packed[:, column * (2 * size - column - 1) // 2 + row].movedim((1, 2), (-2, -1))


def get_matrix_size(packed: Tensor) -> int:
    """Return K."""
    return int(math.sqrt(2 * packed.shape[1]))


def count_working_floats(size: int) -> int:
    """Return the working set of eliminating one matrix of `size`: a few of its columns."""
    return 3 * size


def get_entry_multiplicity(packed: Tensor) -> Tensor:
    """Count how often each entry of `packed` occurs in its matrix, (1, K (K + 1) / 2, 1, ...)."""
    identity = torch.eye(get_matrix_size(packed), dtype=packed.dtype, device=packed.device)
    return (2 - pack_symmetric(identity[None])).view(1, -1, *[1] * (packed.ndim - 2))


def compute_outer_product(vectors: Tensor) -> Tensor:
    """(..., K) to (..., K, K)."""
    return vectors[..., None] * vectors[..., None, :]


def get_column_views(packed: Tensor) -> tuple[Tensor, ...]:
    """Views (K - j, B, ...) of each column j, from the diagonal down."""
    return packed.transpose(0, 1).split_with_sizes(list(range(get_matrix_size(packed), 0, -1)))


def eliminate_(columns: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Turn `columns` into those of Cholesky's factor L. Also returns 1 / L[j, j] of all but the last.

    The last pivot is left without its root: for [[A, b], [bᵀ, c]] it is c - bᵀA⁻¹b, which may be 0 or less.
    """
    factor: list[Tensor] = []
    scales: list[Tensor] = []
    for j, column in enumerate(columns):
        if j:
            scales.append(factor[-1][0].rsqrt())
            factor[-1].mul_(scales[-1])
        for m, earlier in enumerate(factor):
            column.addcmul_(earlier[j - m :], earlier[j - m], value=-1)
        factor.append(column)
    return factor, scales


def invert_(
    packed: Tensor, valid_mask: Tensor | None = None, unit_pivot: bool = False
) -> tuple[Tensor, Tensor]:
    """Inverses of positive definite matrices, and their last pivots (B, ...). `packed` may be overwritten.

    Args:
        valid_mask: (B, ...) 0 for matrices whose results are to be 0, and 1 for the others.
        unit_pivot: take each corner to be the one that makes the last pivot 1. The inverse of
            [[A, b], [bᵀ, c]] is then the second moment of (x, -1), where x ~ N(A⁻¹b, A⁻¹).
    """
    if packed.requires_grad:
        return _Inverse.apply(packed, valid_mask, unit_pivot)
    columns = get_column_views(packed)
    rows = get_column_views(torch.zeros_like(packed))[::-1]  # (i + 1, ...) each; they become L⁻¹
    _, scales = eliminate_(columns)
    diagonal = 1 if valid_mask is None else valid_mask
    last_pivot = columns[-1][0] * diagonal
    if not unit_pivot:
        scales.append(columns[-1][0].rsqrt())
    for i, row in enumerate(rows):
        row[i] = diagonal
        for m in range(i):
            row[: m + 1].addcmul_(rows[m], columns[m][i - m], value=-1)
        if i < len(scales):
            row.mul_(scales[i])
    for j, column in enumerate(columns):
        column.zero_()
        for m, row in enumerate(rows[j:]):
            column[: m + 1].addcmul_(row[j:], row[j])
    return packed, last_pivot


class _Inverse(torch.autograd.Function):
    """`invert_` with dY = -Y dM Y for its gradient: a tenth of the ops of going back through its steps."""

    @staticmethod
    def forward(packed: Tensor, valid_mask: Tensor | None, unit_pivot: bool) -> tuple[Tensor, Tensor]:
        return invert_(packed.detach().clone(), valid_mask, unit_pivot)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*outputs)
        ctx.unit_pivot = inputs[2]

    @staticmethod
    def backward(ctx: Any, inverse_grad: Tensor, pivot_grad: Tensor) -> tuple[Tensor, None, None]:
        packed, last_pivot = ctx.saved_tensors
        multiplicity = get_entry_multiplicity(packed)
        inverse = unpack_symmetric(packed)
        grad = _multiply(_multiply(inverse, unpack_symmetric(inverse_grad / multiplicity)), inverse)
        # The last row is the last pivot's derivative over that pivot; a pivot fixed at 1 has none.
        along_pivot = pivot_grad + grad[..., -1, -1] if ctx.unit_pivot else pivot_grad * last_pivot.square()
        grad = along_pivot[..., None, None] * compute_outer_product(inverse[..., -1]) - grad
        return pack_symmetric(grad) * multiplicity, None, None


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, which TF32 would round, and which would copy the batch to the front."""
    total = left[..., :1] * right[..., :1, :]
    for m in range(1, left.shape[-1]):
        total.addcmul_(left[..., m, None], right[..., m, None, :])
    return total
