"""The video stream of the digit recogniser: `VisualFrontend` with the word model as its head."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lipspline import VisualFrontend, WarpedSplineClassifier
from lipspline.data.dataset import Batch


class LipStream(nn.Module):
    def __init__(self, train_frontend: bool = True, train_tracker: bool = False) -> None:
        super().__init__()
        self.frontend = VisualFrontend(out_dim=128, train_tracker=train_tracker)
        if not train_frontend:
            self.frontend.requires_grad_(False)
        self.head = WarpedSplineClassifier()

    @torch.no_grad()
    def initialise_head(self, batch: Batch) -> Self:
        """Fit the head by EM, and make it trainable from there."""
        features = self.frontend(batch.video, batch.lengths)
        self.head.fit(features, batch.labels, batch.lengths).make_trainable()
        return self

    def forward(self, batch: Batch) -> Tensor:
        return self.head(self.frontend(batch.video, batch.lengths), batch.lengths)


def augment_video(batch: Batch) -> Batch:
    """Apply a small random affine warp and gain to each clip. Mirror some, and trim a frame from some."""
    video, lengths = batch.video / 255, batch.lengths
    clip_count, frame_count = video.shape[:2]
    trim_mask = torch.randint(4, (2, clip_count), device=video.device) == 0
    frame_indices = (torch.arange(frame_count, device=video.device) + trim_mask[0, :, None]).clamp_max(
        frame_count - 1
    )
    video = video[torch.arange(clip_count)[:, None], frame_indices].flatten(1, 2)

    warp = torch.eye(2, 3) + 0.04 * torch.randn(clip_count, 2, 3)
    warp[torch.rand(clip_count) < 0.5, 0] *= -1
    grid = F.affine_grid(warp.to(video), list(video.shape), align_corners=False)
    video = F.grid_sample(video, grid, padding_mode="border", align_corners=False)
    video = video * (1 - 0.2 * torch.rand_like(video[:, :1, :1, :1]))
    return batch._replace(video=video.view(batch.video.shape), lengths=lengths - trim_mask.sum(0))
