"""B-splines with uniform knots on [0, 1]."""

import torch
from torch import Tensor

from lipspline.checks import check_count


def bspline_basis(times: Tensor, order: int = 4, knots: int = 1) -> Tensor:
    """The clamped B-spline basis at `times` (...), as (..., order + knots). Differentiable in `times`.

    Args:
        times: in [0, 1]; outside it the basis keeps its value at the nearer end.
        order: degree + 1, Wang's p; 4 is cubic.
        knots: the number of interior knots, Wang's q.

    >>> bspline_basis(torch.tensor([0.0, 0.25, 1.0]), order=2, knots=1).tolist()
    [[1.0, 0.0, 0.0], [0.5, 0.5, 0.0], [0.0, 0.0, 1.0]]
    """
    check_count("order", order)
    check_count("knots", knots, 0)
    span_count = knots + 1
    times = times.to(torch.promote_types(times.dtype, torch.float32))
    position = times.clamp(0, 1)[..., None] * span_count  # the knots are at the integers
    grid = (
        torch.arange(-order, span_count + order + 1, device=times.device).clamp(0, span_count).to(times.dtype)
    )
    basis = (position.floor().clamp_max(knots) == grid[order : order + span_count]).to(times.dtype)
    for degree in range(1, order):  # Cox-de Boor: each function contributes to two of the next degree
        start, end = (
            grid[order - degree + 1 : order + span_count],
            grid[order + 1 : order + span_count + degree],
        )
        rising = basis * (position - start) / (end - start)
        basis = torch.nn.functional.pad(basis - rising, (0, 1)) + torch.nn.functional.pad(rising, (1, 0))
    return basis
