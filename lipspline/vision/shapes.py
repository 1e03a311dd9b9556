"""Luettin's intensity profiles, the shape and profile models of both papers, and their training."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any, Self

import torch
from safetensors.torch import load
from torch import Tensor, nn
from torch.nn import functional as F

from lipspline.conventions import RIGHT_CORNER_INDEX, RING_POINT_COUNT
from lipspline.errors import InputError
from lipspline.vision.contours import View, compute_mouth_pose, compute_norm, map_to_patch, sample_patches
from lipspline.vision.point_model import (
    PointModel,
    PrincipalModes,
    align_shapes,
    clamp_weights,
    compute_pose_directions,
    compute_procrustes_mean,
)
from lipspline.vision.sampling import downsample_frames, downsample_pose, sample_at, to_grey

PROFILE_VIEW = View(56, 56, 32.0)
PROFILE_SAMPLES = 7
_SPACING = 0.035  # between the samples of a profile, in mouth widths
_MIN_VARIANCE = 1e-4  # a variance of grey levels below this is noise, and is not amplified
SINGLE_MODES, DOUBLE_MODES, PROFILE_MODES = 8, 10, 12
_MIN_MOUTH_WIDTH = 4  # pixels
_MIRRORED_RING = [(RIGHT_CORNER_INDEX - point) % RING_POINT_COUNT for point in range(RING_POINT_COUNT)]


def sample_profiles(patches: Tensor, points: Tensor) -> Tensor:
    """Concatenated profiles `(N, ..., 7, P)` of `(N, 1, h, w)` across contours `(N, ..., P, 2)`.

    They have mean 0 and variance 1 together, which removes the light's level and contrast. An inner point
    takes the normal of its outer point, since a closed inner contour has none at its corners.
    """
    x, y = points.movedim(-1, 0).contiguous()[..., None, :]
    outer_x, outer_y = x[..., :RING_POINT_COUNT], y[..., :RING_POINT_COUNT]
    along_x, along_y = (v.roll(-1, -1) - v.roll(1, -1) for v in (outer_x, outer_y))
    width = sum((v[..., RIGHT_CORNER_INDEX, None] - v[..., :1]).square() for v in (x, y))
    scale = ((width + 1e-6) / (along_x.square() + along_y.square() + 1e-6)).sqrt()
    steps = torch.arange(PROFILE_SAMPLES, device=x.device, dtype=x.dtype)[:, None] - PROFILE_SAMPLES // 2
    ring_count = points.shape[-2] // RING_POINT_COUNT
    x = torch.addcmul(x, steps, (along_y * scale).tile(ring_count), value=_SPACING)
    y = torch.addcmul(y, steps, (along_x * scale).tile(ring_count), value=-_SPACING)
    levels = sample_at(patches, x, y)[:, 0]
    return F.layer_norm(levels, levels.shape[-2:], eps=_MIN_VARIANCE)


class ProfileModel(PrincipalModes):
    """Concatenated profiles `(7, P)`."""

    def decompose(self, profiles: Tensor) -> tuple[Tensor, Tensor]:
        """The allowed weights `(..., K)` nearest to `profiles`, and the residuals `(..., 7 P)` they leave."""
        weights = clamp_weights(self.project(profiles))
        return weights, (profiles - self.reconstruct(weights)).flatten(-2)


class ShapeModels(nn.Module):
    """Point and profile models of the outer contour (`single_…`) and of both contours (`double_…`)."""

    def __init__(
        self,
        single_points: PointModel,
        double_points: PointModel,
        single_profiles: ProfileModel,
        double_profiles: ProfileModel,
    ) -> None:
        super().__init__()
        self.single_points, self.double_points = single_points, double_points
        self.single_profiles, self.double_profiles = single_profiles, double_profiles

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Self:
        """The models whose `state_dict()` is `state`."""

        def get_fields(model: str) -> list[Tensor]:
            return [state[f"{model}.{field}"] for field in ("mean", "modes", "deviations")]

        try:
            return cls(
                PointModel(*get_fields("single_points")),
                PointModel(*get_fields("double_points")),
                ProfileModel(*get_fields("single_profiles")),
                ProfileModel(*get_fields("double_profiles")),
            )
        except KeyError as missing:
            raise InputError(f"shape models: the tensor {missing} is missing") from None

    @classmethod
    def default(cls) -> Self:
        """A new copy of the models that ship with the package."""
        return cls.from_state(load((files("lipspline") / "weights" / "shape.safetensors").read_bytes()))


@torch.no_grad()
def fit_shape_models(
    images: Sequence[Tensor] | Tensor,
    shapes: Tensor,
    weights: Tensor | None = None,
    *,
    prior_images: float = 5.0,
) -> ShapeModels:
    """Fit all four models to labelled images and to their mirror images.

    Args:
        images: N images `(C, H, W)` of any sizes, grey or RGB, uint8 or float in [0, 1]. They are read one
            at a time.
        shapes: `(N, 28, 2)` pixels, the outer ring and then the inner; see `contours.resample_lips`.
        weights: `(N,)`, how many images each one counts as; 1 by default.
        prior_images: how many images the variation of the shipped models counts as. It supplies the modes
            that a few images cannot show. The means are always those of `images`.
    """
    if shapes.shape != (len(images), 2 * RING_POINT_COUNT, 2) or not len(images):
        raise InputError(
            f"expected shapes (N, {2 * RING_POINT_COUNT}, 2) for N ≥ 1 images, "
            f"received {tuple(shapes.shape)} for {len(images)}"
        )
    counts = torch.ones(len(shapes)).double() if weights is None else weights.cpu().double()
    if counts.shape != shapes.shape[:1] or not (counts.isfinite() & (counts > 0)).all():
        raise InputError(f"expected {len(shapes)} positive weights, received {tuple(counts.shape)}")
    shapes = shapes.cpu().double()
    samples = [_sample_mouth_patch(image, shapes[index], index) for index, image in enumerate(images)]
    patches, points = (torch.stack(field) for field in zip(*samples, strict=True))
    mirrored = points[:, _MIRRORED_RING + [RING_POINT_COUNT + point for point in _MIRRORED_RING]]
    mirrored[..., 0] = PROFILE_VIEW.width - 1 - mirrored[..., 0]
    patches, points = torch.cat([patches, patches.flip(-1)]), torch.cat([points, mirrored])

    fractions = counts.repeat(2) / (2 * counts.sum())
    prior_fraction = prior_images / (prior_images + float(counts.sum()))
    priors: dict[str, Any] = dict(ShapeModels.default().double().named_children()) if prior_images else {}

    def estimate_covariance(name: str, offsets: Tensor) -> Tensor:
        scatter = (fractions[:, None] * offsets.flatten(1)).T @ offsets.flatten(1)
        prior = priors.get(name)
        return scatter if prior is None else scatter.lerp(prior.compute_covariance(), prior_fraction)

    state: dict[str, Tensor] = {}
    contours = {"single": (points[:, :RING_POINT_COUNT], SINGLE_MODES), "double": (points, DOUBLE_MODES)}
    for name, (contour, count) in contours.items():
        mean = compute_procrustes_mean(contour, fractions)
        poses = compute_pose_directions(mean).flatten(1)
        without_pose = torch.eye(mean.numel()).double() - poses.T @ poses
        covariance = estimate_covariance(f"{name}_points", align_shapes(contour, mean)[1] - mean)
        covariance = without_pose @ covariance @ without_pose
        state |= _compute_principal_modes(f"{name}_points", mean, covariance, count)

        name = f"{name}_profiles"
        profiles = sample_profiles(patches, contour)
        mean = (fractions[:, None, None] * profiles).sum(0)
        covariance = estimate_covariance(name, profiles - mean)
        state |= _compute_principal_modes(name, mean, covariance, PROFILE_MODES)
    return ShapeModels.from_state(state)


def _sample_mouth_patch(image: Tensor, shape: Tensor, index: int) -> tuple[Tensor, Tensor]:
    """One image's profile patch, and its shape in that patch's pixels."""
    if image.ndim != 3 or len(image) not in (1, 3):
        raise InputError(f"image {index + 1}: expected (1 or 3, H, W), received {tuple(image.shape)}")
    pose = compute_mouth_pose(shape[:RING_POINT_COUNT])
    width = float(compute_norm(pose[2:]))
    if not shape.isfinite().all() or width < _MIN_MOUTH_WIDTH:
        raise InputError(
            f"image {index + 1}: its points must be finite, with the corners {_MIN_MOUTH_WIDTH} pixels apart"
        )
    if not (0 <= pose[0] < image.shape[2] and 0 <= pose[1] < image.shape[1]):
        raise InputError(f"image {index + 1}: its points lie outside the image")
    factor = max(1, int(width / PROFILE_VIEW.mouth_width))  # sampling a large mouth directly would alias
    image = downsample_frames(image.cpu()[None], factor).double()
    patch = sample_patches(to_grey(image), downsample_pose(pose[None], factor), PROFILE_VIEW)
    return patch[0], map_to_patch(shape, pose, PROFILE_VIEW)


def _compute_principal_modes(name: str, mean: Tensor, covariance: Tensor, count: int) -> dict[str, Tensor]:
    """The state of the model `name` that keeps the `count` largest modes of `compute_covariance`."""
    variances, vectors = torch.linalg.eigh(covariance)
    variances, modes = variances.flip(0)[:count], vectors.T.flip(0)[:count]
    if variances[-1] < 1e-10:
        raise InputError(f"the images vary in fewer than {count} ways: add some, or set prior_images above 0")
    # Mirroring makes entries tie in size, so a ramp and not the largest entry fixes each mode's sign.
    modes = modes * (modes @ torch.arange(mean.numel()).double().square()).sign()[:, None]
    fields = {"mean": mean, "modes": modes.unflatten(1, mean.shape), "deviations": variances.sqrt()}
    return {f"{name}.{field}": value.float().contiguous() for field, value in fields.items()}
