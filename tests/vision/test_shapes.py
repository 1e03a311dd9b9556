import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from scipy.spatial import procrustes
from sklearn.decomposition import PCA
from torch.nn import functional as F

from lipspline.errors import InputError
from lipspline.vision.point_model import align_shapes, apply_pose
from lipspline.vision.shapes import ShapeModels, fit_shape_models, sample_profiles

MIRROR = [7, 6, 5, 4, 3, 2, 1, 0, 13, 12, 11, 10, 9, 8]


@pytest.mark.parametrize("name", ["single_points", "double_points"])
def test_encode_inverts_decode_at_any_pose(name):
    model = getattr(ShapeModels.default(), name)
    pose, weights = 40 * torch.randn(3, 5, 4), torch.randn(3, 5, len(model.modes))
    torch.testing.assert_close(model.encode(model.decode(pose, weights)), (pose, weights), atol=2e-3, rtol=0)


def test_search_basis_is_orthogonal():
    basis = ShapeModels.default().double_points.compute_basis().flatten(1)
    products = basis @ basis.T
    torch.testing.assert_close(products, products.diag().diag(), atol=1e-7, rtol=0)


def test_alignment_agrees_with_scipy():
    mean = ShapeModels.default().single_points.mean.detach().double()
    points = apply_pose(mean + 0.03 * torch.randn_like(mean), torch.tensor([5.0, 9, 30, -20]).double())
    actual, expected = align_shapes(points, mean)[1].numpy(), procrustes(mean.numpy(), points.numpy())[1]
    np.testing.assert_allclose(
        actual / np.linalg.norm(actual), expected / np.linalg.norm(expected), atol=1e-6
    )


def test_modes_agree_with_scikit_learn(paint_mouths):
    images, shapes, _ = paint_mouths(20)
    model = fit_shape_models(images, shapes, prior_images=0).single_points.requires_grad_(False)
    outer = torch.cat([shapes[:, :14], shapes[:, MIRROR] * torch.tensor([-1, 1])])
    pca = PCA(3).fit(align_shapes(outer, model.mean)[1].flatten(1))
    np.testing.assert_allclose(pca.mean_, model.mean.flatten(), atol=1e-4)
    np.testing.assert_allclose(pca.explained_variance_ * 39 / 40, model.deviations[:3] ** 2, rtol=1e-3)
    np.testing.assert_allclose(
        abs(pca.components_ @ model.modes[:3].flatten(1).T.numpy()), np.eye(3), atol=1e-2
    )


def test_image_weight_equals_repeating_the_image(paint_mouths):
    images, shapes, _ = paint_mouths(3)
    weighted = fit_shape_models(images, shapes, torch.tensor([2.0, 1, 1]))
    copied = fit_shape_models(images[[0, 0, 1, 2]], shapes[[0, 0, 1, 2]])
    torch.testing.assert_close(weighted.state_dict(), copied.state_dict(), atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="3 positive weights"):
        fit_shape_models(images, shapes, torch.zeros(3))


def test_fit_is_invariant_to_image_size_and_dtype(paint_mouths):
    images, shapes, _ = paint_mouths(3)
    large = F.interpolate(images[:1], scale_factor=8, mode="bilinear")[0]
    mixed = [large, (255 * images[1]).round().byte(), images[2, :, :70]]
    moved = torch.cat([8 * shapes[:1] + 3.5, shapes[1:]])
    expected, actual = fit_shape_models(images, shapes), fit_shape_models(mixed, moved)
    torch.testing.assert_close(actual.double_points.mean, expected.double_points.mean)
    assert (actual.double_profiles.mean - expected.double_profiles.mean).abs().mean() < 0.1


def test_single_grey_image_takes_modes_from_prior(paint_mouths):
    images, shapes, _ = paint_mouths(1)
    models, shipped = fit_shape_models(images[:, 1:2], shapes), ShapeModels.default()
    for actual, expected in zip(models.children(), shipped.children(), strict=True):
        assert actual.modes.shape == expected.modes.shape
        assert (actual.deviations > 0.5 * expected.deviations).all()
    with pytest.raises(InputError, match="vary in fewer than 8 ways"):
        fit_shape_models(images, shapes, prior_images=0)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda shapes: shapes[:, :14], r"received \(2, 14, 2\)"),
        (lambda shapes: shapes * torch.nan, "image 1: its points must be finite"),
        (lambda shapes: shapes / 88, "corners 4 pixels apart"),
        (lambda shapes: shapes + torch.tensor([0, 500])[:, None, None], "image 2: its points lie outside"),
    ],
)
def test_invalid_labels_raise_error_with_image_index(paint_mouths, corrupt, message):
    images, shapes, _ = paint_mouths(2)
    with pytest.raises(InputError, match=message):
        fit_shape_models(images, corrupt(shapes))


def test_models_are_rebuilt_from_their_saved_state():
    state = ShapeModels.default().state_dict()
    torch.testing.assert_close(ShapeModels.from_state(load(save(state))).state_dict(), state)
    del state["double_points.modes"]
    with pytest.raises(InputError, match=r"double_points\.modes"):
        ShapeModels.from_state(state)


def test_mode_shapes_lie_two_deviations_from_the_mean():
    model = ShapeModels.default().single_points
    weights = model.project(model.make_mode_shapes())
    torch.testing.assert_close(
        weights, torch.eye(8)[:, None] * torch.tensor([-2, 0, 2])[:, None], atol=1e-4, rtol=0
    )


def test_profiles_run_outward_and_are_invariant_to_illumination():
    angles = torch.pi + torch.arange(14) * torch.pi / 7
    circle = 20 + 10 * torch.stack([angles.cos(), angles.sin()], -1)
    radius = (torch.cartesian_prod(torch.arange(41), torch.arange(41)) - 20.0).norm(dim=1).view(1, 1, 41, 41)
    expected = torch.linspace(-1.5, 1.5, 7)[None, :, None].expand(1, 7, 14)
    for image in (radius / 10, 0.2 + radius / 30):
        torch.testing.assert_close(sample_profiles(image, circle[None]), expected, atol=0.05, rtol=0)


def test_profile_weights_are_clamped_to_three_deviations():
    model = ShapeModels.default().single_profiles
    weights, residuals = model.decompose(model.reconstruct(5 * torch.eye(12)))
    torch.testing.assert_close(weights, 3 * torch.eye(12), atol=1e-4, rtol=0)
    torch.testing.assert_close(residuals.norm(dim=1), 2 * model.deviations)
