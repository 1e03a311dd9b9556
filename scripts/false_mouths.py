"""Hard negatives for the tracker's confidence: patches that resemble a mouth but show none."""

import math

import torch
from synthetic_mouths import sample_bernoulli, sample_noise, sample_uniform
from torch import Tensor
from torch.nn import functional as F
from training_views import perturb_pose

from lipspline.conventions import RING_POINT_COUNT
from lipspline.vision.contours import View, compute_mouth_pose, compute_norm, map_to_image, sample_patches
from lipspline.vision.network import PointNetwork

SCENE = 80  # pixels a side
X = torch.linspace(-1, 1, SCENE)
Y = X[:, None]


def sample_face_regions(faces: Tensor, shapes: Tensor, view: View) -> Tensor:
    """Patches of whole faces that miss the mouth: eyes above all, and noses, hair and backdrop."""
    n = len(faces)
    direction = sample_uniform(n, -1.15 * math.pi, 0.15 * math.pi, 0)
    shift = torch.view_as_real(torch.polar(sample_uniform(n, 0.55, 2.2, 0), direction))
    eye = torch.cat([1.24 * sample_bernoulli(n, 0.5, 1) - 0.62, sample_uniform(n, -1.6, -1.15, 1)], 1)
    shift, zeros = torch.lerp(shift, eye, sample_bernoulli(n, 0.4, 1)), torch.zeros(n)
    moved = perturb_pose(compute_mouth_pose(shapes[:, :RING_POINT_COUNT]), shift, zeros, zeros)
    turn = torch.randn(n) * (0.2 + 2 * sample_bernoulli(n, 0.2, 0))
    return sample_patches(
        faces, perturb_pose(moved, torch.zeros(n, 2), sample_uniform(n, -0.9, 0.6, 0), turn), view
    )


def _paint(
    scene: Tensor, centre: Tensor, radii: Tensor, paint: Tensor, visibility: Tensor | float = 1
) -> Tensor:
    """`paint` inside a ragged oval or box; `centre` and `radii` are `(N, 2)` in half scenes."""
    n, power = len(scene), 2 + 2 * int(torch.rand(()) < 0.25)
    x, y = ((axis - centre[:, i, None, None]) / radii[:, i, None, None] for i, axis in enumerate((X, Y)))
    outside = x**power + y**power + sample_noise(n, (7, 7), (SCENE, SCENE)) * sample_uniform(n, 0, 0.15)
    return torch.lerp(
        scene, paint, (((1 - outside) * sample_uniform(n, 4, 15)).sigmoid() * visibility)[:, None]
    )


def _sample_texture(n: int) -> Tensor:
    colour = sample_uniform(n, 0, 1, 3) + torch.randn(n, 3, 1, 1) * sample_uniform(n, 0, 0.25, 3)
    cells = torch.randint(2, 50, (2,)).tolist()
    return (
        colour
        + (sample_noise(n, tuple(cells), (SCENE, SCENE)) * 0.25 * sample_uniform(n, 0, 1) ** 3)[:, None]
    ).clamp(0, 1)


def sample_scenes(faces: Tensor, shapes: Tensor) -> tuple[Tensor, Tensor]:
    """Clutter, mostly with a head and shoulders in front, and the poses of those heads' true mouths."""
    n = len(faces)
    scene = _sample_texture(n)
    for _ in range(4):
        scene = _paint(
            scene,
            sample_uniform(2 * n, -1, 1, 0).view(n, 2),
            torch.rand(n, 2) + 0.05,
            _sample_texture(n),
            sample_bernoulli(n, 0.4),
        )
    visibility, mouth_width = (
        sample_bernoulli(n, 0.75),
        sample_uniform(n, math.log(0.14), math.log(0.6), 1).exp(),
    )  # the mouth's width
    mouth = 0.25 * torch.randn(n, 2) + mouth_width * torch.tensor([0, 1.0])

    def sample_oval(rise: float, width: float, height: float) -> tuple[Tensor, Tensor]:
        radii = mouth_width * torch.tensor([width, height]) * (1 + 0.1 * torch.randn(n, 2))
        return mouth - mouth_width * torch.tensor([0, rise]), radii

    pose = compute_mouth_pose(shapes[:, :RING_POINT_COUNT])
    scene_pose = perturb_pose(pose, -mouth / mouth_width, -mouth_width[:, 0].log(), torch.zeros(n))
    face = F.avg_pool2d(sample_patches(faces, scene_pose, View(2 * SCENE, 2 * SCENE, SCENE)), 2)
    scene = _paint(scene, *sample_oval(-3.3, 3.5, 2.2), _sample_texture(n), visibility)
    scene = _paint(scene, *sample_oval(-0.8, 0.95, 1.2), 0.8 * face.mean((2, 3), keepdim=True), visibility)
    scene = _paint(
        scene,
        *sample_oval(1.8, 1.7, 1.8),
        _sample_texture(n) ** 2 * 0.6,
        visibility * sample_bernoulli(n, 0.85),
    )
    scene = _paint(scene, *sample_oval(0.8, 1.35, 1.8), face, visibility)
    return scene, torch.cat([(mouth + 1) * SCENE / 2, mouth_width * SCENE / 2 * torch.tensor([1, 0])], 1)


@torch.no_grad()
def sample_false_mouths(faces: Tensor, shapes: Tensor, view: View, search: PointNetwork | None) -> Tensor:
    """Parts of `faces`, and scenes made with them, cut where `search`, if given, sees a mouth."""
    scene, true_pose = sample_scenes(faces, shapes)
    pose = torch.tensor([SCENE / 2, SCENE / 2, SCENE / 2, 0]).expand(len(scene), 4)
    for _ in range(2 if search else 0):
        points = search(sample_patches(scene, pose, search.view)).points
        pose = compute_mouth_pose(map_to_image(points[:, :RING_POINT_COUNT], pose, search.view))
    width = compute_norm(pose[:, 2:])
    is_negative = (compute_norm(pose[:, :2] - true_pose[:, :2]) > 0.4 * width) | (width > 2 * true_pose[:, 2])
    return torch.cat(
        [sample_patches(scene, pose, view)[is_negative], sample_face_regions(faces, shapes, view)[::2]]
    )
