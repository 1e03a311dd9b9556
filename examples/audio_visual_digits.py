"""Trains a small audio-visual digit recogniser with Lightning, and tests it in noise on held-out clips.

    python examples/audio_visual_digits.py DIGITS SENTENCES [--plot FILE.png] [--quick]

DIGITS is a corpus of mouth crops with audio. SENTENCES is a directory of other speakers' recordings, from
which the babble is mixed. The video stream is `VisualFrontend` with the word model as its head; the audio
stream is a small convolutional network. Their scores are added with weights from cross-validation within
the training clips, and no part is given the test's signal-to-noise ratio.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from digit_audio import CLEAN, SAMPLE_RATE, AudioStream, Noise, load_babble_sources
from digit_video import LipStream, augment_video
from lightning.pytorch import LightningModule, Trainer, seed_everything
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lipspline.data.dataset import Batch, Sample, collate
from lipspline.data.storage.outputs import check_output, open_output
from lipspline.experiments.datamodule import ClipDataModule

SNR_LEVELS = (CLEAN, 20, 10, 5, 0, -5, -10)  # dB
DRAW_COUNT = 3  # of noise for each clip and level
STREAMS = ("audio only", "video only", "fused")


class StreamModule(LightningModule):
    """Trains a `stream`, which turns a `Batch` into word scores, on batches that `augment` has modified."""

    def __init__(self, stream: nn.Module, augment: Callable[[Batch], Batch], learning_rate: float) -> None:
        super().__init__()
        self.stream, self.augment, self.learning_rate = stream, augment, learning_rate

    def training_step(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.stream(self.augment(batch)), batch.labels)

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.05)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.learning_rate, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def train_stream(
    module: StreamModule, clips: Sequence[Sample], epochs: int, batch_size: int = 20
) -> nn.Module:
    trainer = Trainer(
        devices=1,
        max_epochs=epochs,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, DataLoader(clips, batch_size, shuffle=True, collate_fn=collate))
    return module.stream.eval()


def train_audio(clips: Sequence[Sample], word_count: int, noise: Noise, epochs: int) -> nn.Module:
    return train_stream(
        StreamModule(AudioStream(word_count), noise.add_at_random_snr, 5e-3), clips, epochs, batch_size=50
    )


def train_video(clips: Sequence[Sample], epochs: int, **trainable_parts: bool) -> nn.Module:
    stream = LipStream(**trainable_parts).initialise_head(collate(clips))
    return train_stream(StreamModule(stream, augment_video, 3e-4), clips, epochs)


@torch.no_grad()
def compute_scores(audio: nn.Module, video: nn.Module, batch: Batch, noise: Noise) -> Tensor:
    """Both streams' log probabilities `(kinds, levels, DRAW_COUNT, clips, words, 2)`."""
    audio_scores = [
        audio(noise.add(batch, kind, level))
        for kind in Noise.KINDS
        for level in SNR_LEVELS
        for _ in range(DRAW_COUNT)
    ]
    audio_scores = torch.stack(audio_scores).unflatten(0, (len(Noise.KINDS), len(SNR_LEVELS), DRAW_COUNT))
    return torch.stack(torch.broadcast_tensors(audio_scores, video(batch)), -1).log_softmax(-2)


def fit_fusion_weights(held_out_scores: Tensor, labels: Tensor) -> Tensor:
    """The weights `(2,)` under which the summed scores of clips that no stream trained on are likeliest."""
    weights = torch.full((2,), 0.5, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], line_search_fn="strong_wolfe")
    targets = labels.expand(held_out_scores.shape[:-2]).flatten()

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        # A weak prior keeps the weights finite where the clips are few and all are classified correctly.
        value = (
            F.cross_entropy((held_out_scores @ weights).flatten(0, -2), targets)
            + 1e-3 * weights.square().sum()
        )
        value.backward()
        return value

    optimizer.step(compute_loss)
    return weights.detach()


def plot_accuracy(accuracy: Tensor, path: Path) -> None:
    """`accuracy` is `(kinds, levels, STREAMS)`, in percent."""
    figure = Figure((8, 3.3), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(Noise.KINDS), sharey=True)
    names = ["clean" if level == CLEAN else str(level).replace("-", "−") for level in SNR_LEVELS]
    for panel, kind, curves in zip(panels, Noise.KINDS, accuracy, strict=True):
        for stream, curve, style in zip(STREAMS, curves.T, ("s-", "--", "o-"), strict=True):
            panel.plot(names, curve, style, label=stream, markersize=4)
        panel.set(title=f"{kind.capitalize()} noise", xlabel="Signal-to-noise ratio (dB)")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Held-out accuracy (%)")
    panels[0].legend(loc="lower left")
    with open_output(path, "plot") as temporary:
        figure.savefig(temporary)


def load_split(corpus: Path, per_word: int, split: int, is_quick: bool) -> tuple[list[Sample], Batch, int]:
    """The training clips, all the other clips, and the number of words. They are few, so decoded once."""
    data = ClipDataModule(corpus, train_per_word=per_word, split=split, audio_rate=SAMPLE_RATE)
    test_indices = range(0, len(data.test_set), 50 if is_quick else 1)
    return list(data.train_set), collate([data.test_set[index] for index in test_indices]), len(data.words)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("digits", type=Path)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--leave-out", default="bbaf2n", help="the recording of the digits' own speaker")
    parser.add_argument("--train-per-word", type=int, default=20)
    parser.add_argument("--split", type=int, default=0)
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--audio-epochs", type=int, default=300)
    parser.add_argument("--video-epochs", type=int, default=5)
    parser.add_argument("--plot", type=Path, default=Path("audio_visual_digits.png"))
    parser.add_argument("--quick", action="store_true", help="a tiny run, which only shows that it works")
    options = parser.parse_args()
    if options.quick:
        options.train_per_word, options.folds, options.audio_epochs, options.video_epochs = 2, 2, 1, 1
    check_output(options.plot, "plot")
    seed_everything(0, verbose=False)
    clips, test, word_count = load_split(options.digits, options.train_per_word, options.split, options.quick)
    training_noise, test_noise = map(Noise, load_babble_sources(options.sentences, options.leave_out))

    def train_streams(training_clips: Sequence[Sample]) -> tuple[nn.Module, nn.Module]:
        print(f"Training both streams on {len(training_clips)} clips")
        audio = train_audio(training_clips, word_count, training_noise, options.audio_epochs)
        return audio, train_video(training_clips, options.video_epochs)

    clips.sort(key=lambda clip: clip.label)  # so that each fold holds every word
    held_out_scores, labels = [], []
    for fold in range(options.folds):
        validation = collate(clips[fold :: options.folds])
        fold_clips = [clip for index, clip in enumerate(clips) if index % options.folds != fold]
        held_out_scores.append(compute_scores(*train_streams(fold_clips), validation, training_noise))
        labels.append(validation.labels)
    weights = fit_fusion_weights(torch.cat(held_out_scores, -3), torch.cat(labels))

    test_scores = compute_scores(*train_streams(clips), test, test_noise)
    decisions = torch.cat([test_scores, (test_scores @ weights)[..., None]], -1).argmax(-2)
    accuracy = 100 * (decisions == test.labels[:, None]).float().mean((2, 3))
    print(f"Fusion weights: audio {weights[0]:.2f}, video {weights[1]:.2f}")
    print(f"Accuracy, %, on {len(test.labels)} held-out clips")
    print(f"{'dB':20}" + "".join(f"{'clean' if level == CLEAN else level:>7}" for level in SNR_LEVELS))
    for kind, curves in zip(Noise.KINDS, accuracy, strict=True):
        for stream, curve in zip(STREAMS, curves.T, strict=True):
            print(f"{kind:8}{stream:12}" + "".join(f"{value:7.1f}" for value in curve))
    plot_accuracy(accuracy, options.plot)


if __name__ == "__main__":
    main()
