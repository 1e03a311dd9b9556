import torch

from lipspline.solving import solve_by_elimination


def test_elimination_matches_lapack():
    root, right = torch.randn(2, 3, 20, 20).double(), torch.randn(2, 3, 20, 5).double()
    matrix = root @ root.mT + torch.eye(20)
    torch.testing.assert_close(solve_by_elimination(matrix, right), torch.linalg.solve(matrix, right))
