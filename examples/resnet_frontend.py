"""The usual visual front end of audio-visual speech models, for comparison: a Conv3D and a ResNet-18."""

import torch
from torch import Tensor, nn
from torchvision.models import resnet18


class ResNetFrontend(nn.Module):
    """Normalised grey video `(B, T, 1, H, W)` to `(B, T, 512)`."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv3d(1, 64, (5, 7, 7), (1, 2, 2), (2, 3, 3), bias=False)
        self.trunk = resnet18()
        self.trunk.conv1 = self.trunk.fc = nn.Identity()
        self.stem.to(memory_format=torch.channels_last_3d)
        self.trunk.to(memory_format=torch.channels_last)

    def forward(self, video: Tensor, lengths: Tensor | None = None) -> Tensor:
        """With `lengths`, the ResNet skips the padding."""
        frames = self.stem(video.transpose(1, 2)).permute(0, 2, 3, 4, 1)  # (B, T, h, w, 64)
        if lengths is None:
            return self.trunk(frames.flatten(0, 1).movedim(-1, 1)).unflatten(0, video.shape[:2])
        valid_mask = torch.arange(video.shape[1], device=video.device) < lengths[:, None]
        features = self.trunk(frames[valid_mask].movedim(-1, 1))
        return features.new_zeros(*valid_mask.shape, 512).index_put((valid_mask,), features)
