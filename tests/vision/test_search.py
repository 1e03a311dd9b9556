import numpy as np
import torch
from scipy.optimize import minimize

from lipspline.vision.measure.luettin import minimise_gauss_newton, minimise_nelder_mead


def test_nelder_mead_matches_scipy_on_convex_costs():
    roots, start = torch.randn(6, 4, 4).double() + 2 * torch.eye(4), torch.randn(6, 4).double()
    solutions = minimise_nelder_mead(lambda points: (points @ roots).square().sum(-1), start, 0.5, 60)
    for root, first, actual in zip(roots.numpy(), start.numpy(), solutions, strict=True):
        simplex = np.vstack([first, first + 0.5 * np.eye(4)])
        options = {"initial_simplex": simplex, "maxiter": 61, "xatol": 0, "fatol": 0}  # it counts from 1
        expected = minimize(
            lambda points, matrix: ((points @ matrix) ** 2).sum(),
            first,
            (root,),
            "Nelder-Mead",
            options=options,
        )
        np.testing.assert_allclose(actual, expected.x, atol=1e-9)


def test_nelder_mead_never_increases_the_cost():
    def compute_rough_cost(points):
        return (7 * points).sin().sum(-1) + points.abs().sum(-1).floor()

    start = torch.randn(200, 5)
    assert (
        compute_rough_cost(minimise_nelder_mead(compute_rough_cost, start, 0.3, 20))
        <= compute_rough_cost(start)
    ).all()


def test_gauss_newton_solves_linear_least_squares_in_one_step():
    design, target = torch.randn(3, 4, 9).double(), torch.randn(3, 1, 9).double()
    solutions = minimise_gauss_newton(
        lambda points: points @ design - target, torch.zeros(3, 4).double(), 0.2, 1
    )
    torch.testing.assert_close(solutions, torch.linalg.lstsq(design.mT, target.mT).solution[..., 0])
