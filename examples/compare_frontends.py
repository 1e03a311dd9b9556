"""Video-only accuracy on held-out clips: what training by gradient adds to EM, and what a ResNet reaches.

python examples/compare_frontends.py DIGITS [--splits N] [--models NAME...] [--quick]
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from audio_visual_digits import StreamModule, load_split, train_stream, train_video
from digit_video import LipStream, augment_video
from lightning.pytorch import seed_everything
from resnet_frontend import ResNetFrontend
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2.functional import center_crop, to_dtype

from lipspline import SplinePooling
from lipspline.data.dataset import Batch, Sample, collate

MODELS = {
    "em": "frozen front end, head by EM alone",
    "head": "frozen front end, head trained",
    "frontend": "front end and head trained",
    "tracker": "tracker, front end and head trained",
    "resnet": "Conv3D + ResNet-18",
}


class ResNetStream(nn.Module):
    """The ResNet from random weights, on the middle of the crops, with a temporal layer and a classifier."""

    def __init__(self, word_count: int) -> None:
        super().__init__()
        self.frontend, self.temporal = ResNetFrontend(), nn.Conv1d(512, 128, 3, padding=1)
        self.pool = SplinePooling(order=2, knots=1, smoothing=0.3)
        self.classify = nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(3 * 128, word_count))

    def forward(self, batch: Batch) -> Tensor:
        grey = to_dtype(center_crop(batch.video, [48, 64]), scale=True).mean(2, keepdim=True)
        valid_mask = torch.arange(grey.shape[1], device=grey.device) < batch.lengths[:, None]
        grey = grey * valid_mask[..., None, None, None]
        # Less the clip's mean frame, the input is the movement alone, which a few clips can teach.
        movement = grey - grey.sum(1, keepdim=True) / batch.lengths.view(-1, 1, 1, 1, 1)
        with torch.autocast(grey.device.type, torch.bfloat16, enabled=grey.is_cuda):
            features = self.frontend(movement * valid_mask[..., None, None, None] / 0.05, batch.lengths)
        return self.classify(self.pool(self.temporal(features.float().mT).relu().mT, batch.lengths))


def fit_stream(
    model: str, clips: Sequence[Sample], word_count: int, epochs: int, resnet_epochs: int
) -> nn.Module:
    if model == "resnet":
        return train_stream(
            StreamModule(ResNetStream(word_count), augment_video, 1e-3), clips, resnet_epochs, batch_size=10
        )
    if model == "em":
        return LipStream().initialise_head(collate(clips))
    return train_video(clips, epochs, train_frontend=model != "head", train_tracker=model == "tracker")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("digits", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--train-per-word", type=int, default=10)
    parser.add_argument("--splits", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--resnet-epochs", type=int, default=70)
    parser.add_argument("--quick", action="store_true", help="a tiny run, which only shows that it works")
    options = parser.parse_args()
    if options.quick:
        options.train_per_word = options.epochs = options.resnet_epochs = 1
    for split in range(options.splits):
        clips, test, word_count = load_split(options.digits, options.train_per_word, split, options.quick)
        for model in options.models:
            seed_everything(split, verbose=False)
            start = time.process_time()
            stream = fit_stream(model, clips, word_count, options.epochs, options.resnet_epochs)
            seconds = time.process_time() - start
            with torch.no_grad():
                scores = stream(test)
            accuracy = (scores.argmax(1) == test.labels).float().mean()
            loss = F.cross_entropy(scores, test.labels)
            print(
                f"split {split}  {MODELS[model]:36} {accuracy:6.1%} correct, "
                f"cross-entropy {loss:.3f}, trained in {seconds:.0f} CPU seconds",
                flush=True,
            )


if __name__ == "__main__":
    main()
