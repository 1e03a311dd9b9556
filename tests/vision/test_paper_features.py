import pytest
import torch

from lipspline.vision.contours import compute_contour_error
from lipspline.vision.crops import Crops
from lipspline.vision.measure.interface import TracedFrames
from lipspline.vision.measure.luettin import LuettinFeatures
from lipspline.vision.measure.wang import WangFeatures
from lipspline.vision.point_model import apply_pose
from lipspline.vision.shapes import fit_shape_models
from lipspline.vision.timeline import Timeline
from lipspline.words.normalising import normalise_word

pytestmark = pytest.mark.usefixtures("_no_grad")
TEETH = (0.9, 0.88, 0.8)


@pytest.fixture
def _no_grad():
    with torch.no_grad():
        yield


def make_elliptical_shapes(*mouths):
    """Shapes of mouths given as (width, height, inner height); the inside is 0.8 times as wide."""
    angles = torch.pi + torch.arange(14) * torch.pi / 7
    ring = torch.stack([angles.cos(), angles.sin() / angles.sin().max()], -1) / 2
    sizes = torch.tensor([[(width, height), (0.8 * width, gap)] for width, height, gap in mouths])
    return (ring * sizes[:, :, None]).flatten(1, 2) + torch.tensor([44, 36])


def measure_features(module, images, shapes, weights=None):
    weights = images.new_ones(len(images)) if weights is None else torch.tensor(weights)
    rings, timeline = shapes[None].split(14, 2), Timeline.regular(weights[None])
    features, outer, inner = module(TracedFrames(Crops.whole(images), *rings, weights[None], timeline))
    features = normalise_word(features, weights[None], module.feature_names)
    return dict(zip(module.feature_names, features[0].T, strict=True)), torch.cat([outer[0], inner[0]], 1)


@pytest.mark.parametrize("channels", [slice(3), slice(1, 2)], ids=["colour", "grey"])
def test_wang_features_match_known_mouth_geometry(paint_mouths, channels):
    shapes = make_elliptical_shapes((50, 20, 0), (40, 30, 15), (60, 24, 6))
    bright, _ = measure_features(
        WangFeatures(), paint_mouths(shapes=shapes, inside=TEETH).images[:, channels], shapes
    )
    dark, _ = measure_features(WangFeatures(), paint_mouths(shapes=shapes).images[:, channels], shapes)
    assert bright["width"].tolist() == pytest.approx([1, 0.8, 1.2])
    assert bright["height"].tolist() == pytest.approx([1, 1.5, 1.2])
    assert bright["opening"].tolist() == pytest.approx([0, 0.5, 0.25], abs=1e-6)
    assert bright["teeth"].tolist() == pytest.approx([0, 0.4, 0.2], abs=0.01)
    assert dark["teeth"].max() < 0.01


def test_sizes_are_relative_to_first_valid_frame():
    shapes = make_elliptical_shapes((10, 10, 0), (20, 10, 0), (40, 10, 0), (60, 10, 0))
    features, _ = measure_features(WangFeatures(), torch.rand(4, 3, 72, 88), shapes, [0, 0.1, 0.8, 1])
    assert features["width"].tolist() == pytest.approx([0, 0.5, 1, 1.5])


def test_wang_geometry_is_invariant_to_pose(paint_mouths):
    images, shapes, _ = paint_mouths(3)
    near, _ = measure_features(WangFeatures(), images, shapes)
    far, _ = measure_features(WangFeatures(), images, apply_pose(shapes, torch.tensor([9.0, -4, 0.5, 0.2])))
    del near["teeth"], far["teeth"]
    torch.testing.assert_close(far, near, atol=1e-3, rtol=0)


def test_refinement_reduces_outer_contour_error(paint_mouths, device):
    images, shapes, _ = (value.to(device) for value in paint_mouths(6))
    _, refined = measure_features(WangFeatures(refine=True).to(device), images, shapes + 1.5)
    before, after = (
        compute_contour_error(rings[:, :14], shapes[:, :14]).mean() for rings in (shapes + 1.5, refined)
    )
    assert after < 0.6 * before


@pytest.mark.parametrize("search", ["simplex", "gradient"])
def test_profile_search_reduces_error_of_both_contours(paint_mouths, device, search):
    module = LuettinFeatures(fit_shape_models(*paint_mouths(30)[:2], prior_images=1), search).to(device)
    images, shapes, _ = (value.to(device) for value in paint_mouths(6))
    _, actual = measure_features(module, images[:, 1:2], shapes + 1.5)
    for ring in (slice(14), slice(14, 28)):
        before, after = (
            compute_contour_error(s[:, ring], shapes[:, ring], shapes[:, :14]) for s in (shapes + 1.5, actual)
        )
        assert after.mean() < 0.6 * before.mean()


def test_luettin_features_are_centred_and_track_mouth_opening(paint_mouths):
    shapes = make_elliptical_shapes((48, 16, 0), (48, 24, 8), (48, 32, 16))
    features, _ = measure_features(LuettinFeatures(), paint_mouths(shapes=shapes).images, shapes)
    assert len(features) == (8 + 1 + 12) + (10 + 1 + 12)
    assert torch.stack(list(features.values())).mean(1).abs().max() < 1e-5
    for name in ("single.mode1", "double.mode1", "single.scale"):
        assert (features[name].diff() > 0).all()


def test_auto_search_is_differentiable_only_when_gradients_are_required(paint_mouths):
    images, shapes, _ = paint_mouths(2)
    for search in ("simplex", "gradient"):
        with torch.enable_grad():
            _, actual = measure_features(
                LuettinFeatures(), images.requires_grad_(search == "gradient"), shapes
            )
        torch.testing.assert_close(
            actual, measure_features(LuettinFeatures(search=search), images, shapes)[1]
        )
