import pytest
import torch
from torch.nn import functional as F

from lipspline import Extractor, InputError, LipFeatures, LipTracker
from lipspline.data.render import render_corpus
from lipspline.vision.contours import (
    View,
    compute_contour_error,
    compute_polygon_area,
    map_to_image,
    map_to_patch,
    resample_lips,
    sample_patches,
)
from lipspline.vision.crops import Crops
from lipspline.vision.measure.appearance import VIEW, EdgeHistograms
from lipspline.vision.measure.mouth import is_still
from lipspline.vision.network import STRIDE, _count_votes
from lipspline.vision.sampling import downsample_frames
from lipspline.vision.timeline import Timeline, Window


@pytest.fixture(scope="module")
def rendered():
    return render_corpus(speakers=4, words=1, takes=1, frames=16)


@pytest.fixture(scope="module")
def tracker():
    return LipTracker().requires_grad_(False)


@pytest.mark.parametrize("channels", [3, 1])
def test_contours_follow_rendered_lips(tracker, rendered, channels, device):
    video = rendered.video if channels == 3 else rendered.video.float().mean(2, keepdim=True) / 255
    outer, inner, confidence = (field.cpu() for field in LipTracker().to(device)(video.to(device)))
    true_outer, true_inner = rendered.contours.split(14, 2)
    assert compute_contour_error(outer, true_outer).mean() < 0.025
    assert compute_contour_error(inner, true_inner, true_outer).mean() < 0.025
    assert confidence.min() > 0.9


@pytest.mark.parametrize("scale", [0.5, 3, 5])
def test_contours_scale_with_image_size(tracker, rendered, scale):
    video = rendered.video[0, 4:10]
    resized = F.interpolate(video, scale_factor=scale, mode="bilinear", antialias=True)
    expected = (tracker(video[None]).outer + 0.5) * scale - 0.5
    assert compute_contour_error(tracker(resized[None]).outer, expected).mean() < 0.012


def test_rounded_mouth_keeps_high_confidence(real_data):
    """Frames 8 to 11 show an "oo" that is about as tall as it is wide."""
    (lips,) = Extractor().measure([real_data / "news" / "15263.mp4"])
    assert lips.confidence.min() > 0.4
    assert lips.weights.all()


def test_confidence_is_low_without_a_mouth(tracker):
    blotches = F.interpolate(torch.rand(8, 3, 6, 7), (90, 110), mode="bicubic")
    frames = torch.cat([blotches, torch.rand(4, 3, 90, 110), torch.zeros(1, 3, 90, 110)])
    assert tracker(frames[:, None]).confidence.max() < 0.5


def test_votes_equal_the_weighted_mean_of_each_cells_vote(tracker):
    network, cells = tracker.trace, torch.rand(2, 32, 12, 16)
    weights, x, y = network.vote(cells).flatten(2).unflatten(1, (3, 28)).unbind(1)
    centres = torch.cartesian_prod(torch.arange(1.5, 48, 4), torch.arange(1.5, 64, 4)).flip(-1)
    votes = centres + STRIDE * torch.stack([x, y], -1)
    expected = (weights.softmax(2)[..., None] * votes).sum(2)
    torch.testing.assert_close(
        _count_votes(cells.movedim(1, -1), network.vote.weight, network.vote.bias, torch.float32),
        expected,
        atol=1e-3,
        rtol=0,
    )


def test_is_still_separates_resting_from_speaking(tracker, rendered):
    resting = (rendered.video[:, :1] + 2 * torch.randn(rendered.video.shape)).clamp(0, 255).byte()
    outer, inner, confidence = tracker(torch.cat([rendered.video, resting]))
    assert is_still(torch.cat([outer, inner], 2), confidence).tolist() == [False] * 4 + [True] * 4


def test_edge_histograms_are_mirror_invariant_and_direction_selective():
    def compute_edges(patches):
        pose = torch.tensor([23.5, 19.5, VIEW.mouth_width, 0]).expand(1, len(patches), 4)
        weights = torch.ones(1, len(patches))
        return EdgeHistograms()(Crops.whole(patches), pose, weights, Timeline.regular(weights))

    patches = torch.rand(3, 1, VIEW.height, VIEW.width)
    torch.testing.assert_close(compute_edges(patches), compute_edges(patches.flip(-1)))
    brighter_below = torch.linspace(0.1, 0.9, VIEW.height)[:, None].expand(1, 1, -1, VIEW.width)
    assert compute_edges(brighter_below).view(6, -1).mean(1).argmax() == 0


@pytest.mark.parametrize("factor", [1, 2, 5])
def test_downsampling_equals_average_pooling(factor):
    frames = torch.randint(256, (2, 3, 23, 31), dtype=torch.uint8)
    torch.testing.assert_close(downsample_frames(frames, factor), F.avg_pool2d(frames / 255, factor))


def test_running_mean_ignores_frames_of_zero_weight():
    values, weights = torch.full((1, 9, 1), 3.0), torch.ones(1, 9)
    values[0, 4], weights[0, 4] = 100, 0
    torch.testing.assert_close(
        Timeline.regular(weights).mean(values, weights, Window(0.2)), torch.full((1, 9, 1), 3.0)
    )


def test_patch_sampling_and_point_mapping_use_same_coordinates():
    view, pose = View(5, 7, 4), torch.tensor([[20.0, 15, 8, 3]])
    ramps = torch.stack(torch.meshgrid(torch.arange(40.0), torch.arange(30.0), indexing="xy"))[None]
    pixels = torch.cartesian_prod(torch.arange(5.0), torch.arange(7.0)).flip(1)[None]
    in_image = map_to_image(pixels, pose, view)
    torch.testing.assert_close(sample_patches(ramps, pose, view).flatten(2).mT, in_image)
    torch.testing.assert_close(map_to_patch(in_image, pose, view), pixels)


def test_a_circle_is_resampled_evenly():
    def make_circle(points):
        angles = torch.pi + torch.arange(points) * 2 * torch.pi / points
        return torch.stack([angles.cos(), angles.sin()], 1)

    torch.testing.assert_close(resample_lips(make_circle(20)), make_circle(14), atol=0.01, rtol=0)
    assert compute_polygon_area(make_circle(200)) == pytest.approx(torch.pi, rel=1e-3)
    assert compute_contour_error(make_circle(200), 1.1 * make_circle(12)) == pytest.approx(
        0.1 / 2.2, rel=0.01
    )


@pytest.mark.parametrize(
    ("video", "cause"),
    [(torch.zeros(5, 3, 60, 80), r"received \(5, 3, 60, 80\)"), (torch.zeros(1, 5, 3, 9, 9).long(), "int64")],
)
def test_invalid_video_shape_or_dtype_is_rejected(video, cause):
    with pytest.raises(InputError, match=cause):
        LipFeatures()(video)
