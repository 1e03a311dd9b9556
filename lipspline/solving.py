"""Small positive definite systems, solved without host synchronisation and in ops that ONNX has."""

import torch
from torch import Tensor


def solve_definite(matrix: Tensor, right: Tensor) -> Tensor:
    """Solve `matrix` X = `right` for X `(..., k, M)`; `matrix` `(..., k, k)` is positive definite.

    LAPACK serves eager CPU calls only. On CUDA `solve_ex` synchronises with the host, which a graph capture
    does not allow, and ONNX has no solver.
    """
    if matrix.device.type == "cpu" and not torch.compiler.is_compiling():
        return torch.linalg.solve_ex(matrix, right).result
    return solve_by_elimination(matrix, right)


def solve_by_elimination(matrix: Tensor, right: Tensor) -> Tensor:
    """Gauss-Jordan elimination in k steps. A positive definite `matrix` needs no pivoting."""
    size = matrix.shape[-1]
    rows = torch.arange(size, device=matrix.device)[:, None]
    system = torch.cat([matrix, right], -1)  # each step drops the column that it has eliminated
    for step in range(size):
        column, remainder = system[..., :1], system[..., 1:]
        pivot_row = remainder[..., step : step + 1, :] / column[..., step : step + 1, :]
        system = torch.where(rows == step, pivot_row, remainder - column * pivot_row)
    return system
