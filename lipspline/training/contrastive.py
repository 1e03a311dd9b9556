"""The Lightning module that trains a `LipEncoder` to match the lips to the audio."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lipspline.data.features import FeatureSet
from lipspline.encoder import EMBEDDING_SIZE, FRAME_SHIFT_SECONDS, LipEncoder
from lipspline.training.chunks import MEL_COUNT, read_chunks

STEPS_PER_EPOCH = 50  # A checkpoint is written after each epoch.
_BATCH_SIZE = 24  # Windows for each device.
_WINDOW_FRAME_COUNT, _MIN_WINDOW_FRAME_COUNT = 24, 8
_SHORT_WINDOW_FRACTION = 0.3  # These teach the encoder to read tight clips.
_GAIN_STD, _LIP_NOISE_STD, _MEL_NOISE_STD, _LOG_SPEED_STD = 0.2, 0.6, 0.3, 0.05
_INVERSE_TEMPERATURE = 10.0
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 0.05
_AUDIO_WIDTH, _AUDIO_LAYER_COUNT = 96, 3
_STATISTICS_CHUNK_COUNT = 512


class ContrastiveModule(LightningModule):
    """InfoNCE between the frames of the lips and of the audio, whose network is discarded afterwards.

    A batch depends only on the seed, the rank and the step, so a resumed run equals an uninterrupted one.

    Args:
        chunks: from `make_chunks`.
        lags: `(N,)` frames by which each chunk's audio is late.
        train_indices: the chunks to train on.
    """

    def __init__(
        self, chunks: FeatureSet, lags: Tensor, train_indices: Tensor, step_count: int, seed: int
    ) -> None:
        super().__init__()
        self.chunks, self.lags, self.train_indices = chunks, lags, train_indices
        self.step_count, self.seed = step_count, seed
        lips, weights, _, targets = read_chunks(chunks, train_indices[:_STATISTICS_CHUNK_COUNT])
        valid_mask = weights > 0
        chunk_means = (lips * valid_mask[..., None]).sum(1, keepdim=True) / valid_mask.sum(1)[:, None, None]
        self.lip_std = (lips - chunk_means)[valid_mask].std(0) + 1e-6
        self.target_std = targets[valid_mask].std(0) + 1e-6
        self.encoder = LipEncoder(chunks.feature_names[: lips.shape[2]])
        self.encoder.input_mean.copy_(lips[valid_mask].mean(0))
        self.encoder.input_scale.div_(self.lip_std)

        self.has_mel_targets = targets.shape[2] == MEL_COUNT  # A speech model's states need no more layers.
        self.audio_input = nn.Linear(targets.shape[2], _AUDIO_WIDTH)
        self.audio_layers = nn.ModuleList(
            nn.Sequential(
                nn.GroupNorm(1, _AUDIO_WIDTH), nn.GELU(), nn.Conv1d(_AUDIO_WIDTH, _AUDIO_WIDTH, 3, padding=1)
            )
            for _ in range(_AUDIO_LAYER_COUNT if self.has_mel_targets else 0)
        )
        self.audio_output = nn.Linear(_AUDIO_WIDTH, EMBEDDING_SIZE)

    def forward(self, lips: Tensor, times: Tensor, weights: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The unit vectors `(B, T, 64)` of the lips and of the audio."""
        hidden = self.audio_input(targets).mT
        for layer in self.audio_layers:
            hidden = hidden + layer(hidden)
        return self.encoder(lips, times, weights), F.normalize(self.audio_output(hidden.mT).float(), dim=2)

    def sample_windows(self, indices: Tensor, generator: torch.Generator) -> list[Tensor]:
        """The arguments of `forward` for one random window of each chunk, with its audio in sync."""
        batch = read_chunks(self.chunks, indices)
        lags, lengths = self.lags[indices, None], self.chunks.lengths[indices, None]
        start_counts = (lengths - lags.abs() - _WINDOW_FRAME_COUNT).clamp_min(0) + 1
        starts = (torch.rand(lags.shape, generator=generator) * start_counts).long() + (-lags).relu()
        offsets = torch.arange(_WINDOW_FRAME_COUNT).expand(len(indices), -1)
        rows = torch.arange(len(indices))[:, None]
        lip_frames, audio_frames = starts + offsets, starts + offsets + lags
        valid_mask = lip_frames.maximum(audio_frames) < lengths
        lip_frames, audio_frames = lip_frames * valid_mask, audio_frames * valid_mask
        targets = batch.targets[rows, audio_frames] / self.target_std * valid_mask[..., None]
        weights = batch.weights[rows, lip_frames] * valid_mask
        return [batch.lips[rows, lip_frames], offsets * FRAME_SHIFT_SECONDS, weights, targets]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(range(STEPS_PER_EPOCH), batch_size=None, generator=torch.Generator())  # type: ignore[arg-type]

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> list[Tensor]:
        """Draw and augment this step's windows."""
        generator = torch.Generator().manual_seed(hash((self.seed, self.global_rank, self.global_step)))

        def draw_noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator)

        frame_counts = self.chunks.lengths[self.train_indices].float()
        draws = frame_counts.multinomial(_BATCH_SIZE, replacement=True, generator=generator)
        lips, times, weights, targets = self.sample_windows(self.train_indices[draws], generator)
        gains = _GAIN_STD * draw_noise(_BATCH_SIZE, 1, lips.shape[2])
        lips = lips + gains * (lips - lips.mean(1, keepdim=True))
        lips = lips + _LIP_NOISE_STD * self.lip_std * draw_noise(*lips.shape)
        if self.has_mel_targets:
            targets = targets * (1 + _GAIN_STD * draw_noise(_BATCH_SIZE, 1, MEL_COUNT))
            targets = targets + _MEL_NOISE_STD * draw_noise(*targets.shape)
        short_count = round(_SHORT_WINDOW_FRACTION * _BATCH_SIZE)
        lengths = torch.randint(
            _MIN_WINDOW_FRAME_COUNT, _WINDOW_FRAME_COUNT, (short_count, 1), generator=generator
        )
        weights[:short_count] *= torch.arange(_WINDOW_FRAME_COUNT) < lengths
        return [lips, times * (_LOG_SPEED_STD * draw_noise(_BATCH_SIZE, 1)).exp(), weights, targets]

    def training_step(self, batch: list[Tensor]) -> Tensor:
        lips, audio = (vectors.flatten(0, 1) for vectors in self(*batch))
        valid_mask = batch[2].flatten() > 0
        logits = (_INVERSE_TEMPERATURE * lips) @ (audio * valid_mask[:, None]).T
        labels = torch.arange(len(logits), device=self.device).where(valid_mask, -1)
        return sum(F.cross_entropy(scores, labels, ignore_index=-1) for scores in (logits, logits.T)) / 2  # type: ignore[return-value]

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, _LEARNING_RATE, self.step_count, pct_start=0.1
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    @torch.no_grad()
    def compute_match_accuracy(self, indices: Tensor) -> float:
        """The fraction of these chunks whose lips, in one window, match their own audio best."""
        windows = self.sample_windows(indices, torch.Generator().manual_seed(self.seed))
        windows = [tensor.to(self.device) for tensor in windows]
        lips, audio = (vectors.flatten(1) for vectors in self(*windows))
        return float(((lips @ audio.T).argmax(1).cpu() == torch.arange(len(indices))).float().mean())
