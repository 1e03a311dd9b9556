"""Facial landmarks in whole frames, from kornia's face detector (YuNet)."""

from collections.abc import Mapping
from functools import cache

import torch
from kornia.models.yunet import YuNet
from kornia.models.yunet.processors import PriorBox, decode
from torch import Tensor, nn
from torch.nn import functional as F

_PRIOR_SIZES, _PRIOR_STEPS = [[10, 16, 24], [32, 48], [64, 96], [128, 192, 256]], [8, 16, 32, 64]
_VARIANCES = [0.1, 0.2]  # They scale the network's offsets.
_MIN_SIDE = 64  # The network halves an image six times.


@cache
def _make_priors(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the prior boxes `(P, 4)` and the size x, y. They are never freed, as CUDA graphs read them."""
    priors = PriorBox(_PRIOR_SIZES, _PRIOR_STEPS, False, (height, width))()
    return priors.to(device), torch.tensor([width, height], device=device)


class LandmarkDetector(nn.Module):
    """`kornia.contrib.FaceDetector` with batched post-processing, which takes most of that class's time."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            self.network = YuNet("test", pretrained=False).eval()
        self.network.load_state_dict(weights)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: Tensor, face_count: int) -> tuple[Tensor, Tensor]:
        """Detect the `face_count` most probable faces in uint8 RGB `frames` `(N, 3, H, W)`.

        Returns:
            The eyes, nose and mouth corners in pixels, `(N, face_count, 5, 2)`, and scores `(N, face_count)`.
        """
        height, width = frames.shape[2:]
        frames = F.pad(frames, [0, max(0, _MIN_SIDE - width), 0, max(0, _MIN_SIDE - height)])
        outputs = self.network(frames.flip(1).to(torch.float32, memory_format=torch.channels_last))
        scores = (outputs["conf"][..., 1] * outputs["iou"][..., 0].clamp(0, 1)).sqrt()
        priors, size = _make_priors(frames.shape[2], frames.shape[3], frames.device)
        rows = torch.arange(len(frames), device=frames.device)
        landmarks, face_scores = [], []
        # Not torchvision's NMS: importing it takes 2 s, and a CUDA graph needs results of a fixed size.
        for _ in range(face_count):
            score, index = scores.max(1)
            points = decode(outputs["loc"][rows, index], priors[index], _VARIANCES).unflatten(1, (-1, 2))
            landmarks.append(points[:, 2:] * size - 0.5)
            face_scores.append(score)
            is_same_face = ((priors[:, :2] >= points[:, :1]) & (priors[:, :2] <= points[:, 1:2])).all(-1)
            scores = scores.masked_fill(is_same_face, 0).scatter(1, index[:, None], 0)
        return torch.stack(landmarks, 1), torch.stack(face_scores, 1)
