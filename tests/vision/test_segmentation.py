import numpy as np
import pytest
import torch

from lipspline.errors import InputError
from lipspline.vision.contours import compute_contour_error
from lipspline.vision.fcms import FCMS, Settings, fit_ellipse
from lipspline.vision.point_model import apply_pose
from lipspline.vision.region_fit import (
    ActiveShapeModel,
    compute_log_odds,
    compute_region_gradient,
)
from lipspline.vision.sampling import sample_at


def segment_lips(images, ellipse=None, rounds=10):
    return FCMS(rounds).requires_grad_(False)(images, ellipse)


def compute_iou(membership, masks):
    actual, expected = membership > 0.5, masks > 0.5
    return (actual & expected).sum((1, 2)) / (actual | expected).sum((1, 2))


def test_two_iterations_match_numpy_reference(paint_mouths):
    """The textbook formulas over all pixels of the disc, where `FCMS` takes 512 samples of it."""
    image, settings = paint_mouths(1, inside=(0.7, 0.36, 0.38)).images[0], Settings()
    red, green, blue = image.numpy().reshape(3, -1) + 0.05
    colours = np.log(np.stack([red / green, blue / green], 1))
    coordinates = (np.indices((72, 88))[::-1].reshape(2, -1).T - (42, 37)) / (22, 12)
    disc = (coordinates**2).sum(1) < 1.8**2
    centre, spread, t = np.zeros(2), np.eye(2), 0.5
    for _ in range(3):
        radius = (
            np.einsum("pi,ij,pj->p", coordinates - centre, np.linalg.inv(spread), coordinates - centre) + 0.02
        )
        from_lip = (1 - t) ** 2 + settings.lip_shape_weight * radius**5
        from_skin = t**2 + settings.skin_shape_weight * radius**-3
        lip = (1 / from_lip) / (1 / from_lip + 1 / from_skin)
        clusters = disc * lip**2, disc * (1 - lip) ** 2
        lip_mean, skin_mean = (np.average(colours, 0, weights) for weights in clusters)
        within = sum(np.cov(colours.T, aweights=weights, bias=True) for weights in clusters) / 2
        direction = np.linalg.solve(within + settings.colour_noise**2 * np.eye(2), lip_mean - skin_mean)
        gap = direction @ (lip_mean - skin_mean) + settings.min_gap
        t = np.clip(0.5 + (colours - (lip_mean + skin_mean) / 2) @ direction / gap, 0, 1)
        centre = np.average(coordinates, 0, disc * lip) / (1 + settings.centre_prior)
        spread = 4 * np.cov(coordinates.T, aweights=disc * lip, bias=True) + settings.axes_prior * np.eye(2)
        spread /= 1 + settings.axes_prior
    membership = segment_lips(image, torch.tensor([42.0, 37, 22, 12, 0]), rounds=2).membership
    assert abs(membership.flatten().numpy() - lip).max() < 0.06


@pytest.mark.parametrize("cast", [(1, 1, 1), (0.4, 0.4, 0.4), (0.7, 1, 1.3)])
def test_segmentation_is_invariant_to_illumination(paint_mouths, device, cast):
    images, shapes, masks = (value.to(device) for value in paint_mouths(6))
    membership, separation = FCMS().to(device)(images * images.new_tensor(cast)[:, None, None])
    assert compute_iou(membership, masks).min() > 0.85
    assert separation.min() > 0.5
    assert (
        compute_contour_error(ActiveShapeModel().to(device)(membership).points, shapes[:, :14]).mean() < 0.012
    )


def test_initial_ellipse_segments_translated_and_rotated_mouth(paint_mouths):
    mean = ActiveShapeModel().points.mean.detach()
    outer = apply_pose(mean, torch.tensor([[24.0, 20, 28, 14]]))
    images, _, masks = paint_mouths(shapes=torch.cat([outer, 0 * outer], 1))
    assert compute_iou(segment_lips(images, fit_ellipse(outer + 2)).membership, masks) > 0.9


def test_grey_image_has_zero_separation_and_keeps_contour(paint_mouths):
    images, shapes, _ = paint_mouths(3)
    start = shapes[:, :14] + torch.randn(3, 14, 2)
    membership, separation = segment_lips(images[:, 1:2].expand(-1, 3, -1, -1), fit_ellipse(start))
    assert separation.max() < 1e-6
    torch.testing.assert_close(ActiveShapeModel()(membership, start, separation).points, start)


def test_output_is_invariant_to_leading_dimensions_and_batching():
    images = torch.rand(2, 20, 3, 72, 88)
    membership = segment_lips(images).membership
    torch.testing.assert_close(membership[1, 19], segment_lips(images[1, 19]).membership)
    model = ActiveShapeModel()
    torch.testing.assert_close(
        model(membership).points[1, 19], model(membership[1, 19]).points, atol=1e-3, rtol=0
    )
    assert model(segment_lips(images[:0]).membership).points.shape == (0, 20, 14, 2)


def compute_region_score(membership, ring):
    """The summed log-odds `(N,)` of maps `(N, H, W)` inside rings `(N, P, 2)`, by Green's theorem."""
    sides = ring.roll(-1, 1) - ring
    x, y = (ring + (torch.arange(4)[:, None, None, None] + 0.5) / 4 * sides).movedim(0, 1).unbind(-1)
    row_sums = sample_at(compute_log_odds(membership).cumsum(-1)[:, None], x - 0.5, y)[:, 0]
    return (row_sums.mean(1) * sides[..., 1]).sum(1)


def make_smooth_map():
    y, x = torch.meshgrid(torch.arange(72.0), torch.arange(88.0), indexing="ij")
    return (0.5 + 0.25 * (x / 15).sin() + 0.2 * (y / 9).cos())[None]


def test_line_integral_equals_sum_over_region(paint_mouths):
    _, shapes, masks = paint_mouths(1)
    expected = (compute_log_odds(make_smooth_map()) * masks).sum()
    assert compute_region_score(make_smooth_map(), shapes[:, :14]).item() == pytest.approx(
        expected.item(), rel=0.01
    )


def test_region_gradient_matches_autograd_of_line_integral():
    shape, pose = ActiveShapeModel().points.mean[None], torch.tensor([[44.0, 36, 48, 14]])
    (expected,) = torch.autograd.grad(
        compute_region_score(make_smooth_map(), apply_pose(shape, pose)) / 50**2, shape
    )
    assert (
        compute_region_gradient(make_smooth_map(), shape, pose) - expected
    ).norm() < 0.03 * expected.norm()


def test_fit_error_decreases_with_confidence(paint_mouths):
    _, shapes, masks = paint_mouths(4)
    outer = shapes[:, :14]
    fits = [ActiveShapeModel()(masks, outer + 2, torch.full((4,), confidence)) for confidence in (0, 0.1, 1)]
    initial_error, partial_error, final_error = (
        compute_contour_error(fit.points, outer).mean() for fit in fits
    )
    assert final_error < 0.5 * initial_error and final_error < partial_error < initial_error


def test_shape_weights_are_clamped_to_three_deviations():
    bar = torch.zeros(72, 88)
    bar[10:62, 38:50] = 1
    assert ActiveShapeModel()(bar).weights.abs().max() == 3


def test_errors_report_expected_and_received_shape():
    with pytest.raises(InputError, match=r"\(\.\.\., 3, H, W\), received torch.float32 \(2, 1, 8, 8\)"):
        segment_lips(torch.rand(2, 1, 8, 8))
    with pytest.raises(InputError, match=r"float images .* received torch\.uint8"):
        segment_lips(torch.zeros(3, 8, 8, dtype=torch.uint8))
    with pytest.raises(InputError, match=r"\(2, 5\), received \(3, 5\)"):
        segment_lips(torch.rand(2, 3, 8, 8), torch.ones(3, 5))
    with pytest.raises(InputError, match=r"\(2, 14, 2\), got \(2, 12, 2\)"):
        ActiveShapeModel()(torch.rand(2, 8, 8), torch.rand(2, 12, 2))
