"""Fine-tuning a trained `LipReader` by gradient descent, as a Lightning module."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lipspline.data.dataset import Batch
from lipspline.encoder import ENCODER_FEATURE_NAMES
from lipspline.errors import InputError
from lipspline.pipeline.driver import MIN_CONFIDENCE
from lipspline.reader.inputs import Clips
from lipspline.reader.lip_reader import LipReader
from lipspline.words.normalising import normalise_word
from lipspline.words.sequences import FeatureSequence


class FineTuningModule(LightningModule):
    """Minimises the cross-entropy of a copy of `reader` on word clips. `to_reader` returns the result.

    It takes batches of mouth crops from `ClipDataModule` or `clip_loader`. With no data it tunes the
    classifier on the reader's stored training features. A checkpoint holds the whole reader.

    Args:
        components: what is trained, of "classifier", "encoder" and "tracker".
    """

    def __init__(
        self,
        reader: LipReader | bytes,
        components: Sequence[str] = ("classifier",),
        learning_rate: float = 1e-4,
    ) -> None:
        super().__init__()
        reader = reader if isinstance(reader, bytes) else _serialise_reader(reader)
        self.save_hyperparameters(
            {"reader": reader, "components": list(components), "learning_rate": learning_rate}, logger=False
        )
        self.reader = _deserialise_reader(reader, "cpu")
        self.lips, self.encoder = self.reader.extractor.module, self.reader.active_encoder
        self.classifier = self.reader.classifier.make_trainable()
        modules = {"classifier": self.classifier, "encoder": self.encoder, "tracker": self.lips.tracker}
        available = {name: module for name, module in modules.items() if module is not None}
        if not components or not available.keys() >= set(components):
            raise InputError(f"components: expected some of {list(available)}, received {components!r}")
        self.requires_grad_(False)
        for name in components:
            available[name].requires_grad_()

    def forward(self, batch: Batch) -> Tensor:
        """Log scores `(B, words)`, in the order of `reader.words`."""
        if "features" in batch:
            features, times, weights = batch["features"]
        else:
            lips = self.lips(batch.video, batch.lengths)
            clips = FeatureSequence(
                lips.features, batch.times, lips.confidence * (lips.confidence > MIN_CONFIDENCE)
            )
            features, times, weights = self.encoder.append_features(clips) if self.encoder else clips
            names = (*self.lips.feature_names, *ENCODER_FEATURE_NAMES)
            features = features[..., [names.index(name) for name in self.reader.feature_names]]
        if self.reader.reads_video:
            features = normalise_word(features, weights, self.reader.feature_names)
        return self.classifier(features, times=times, weights=weights)

    def training_step(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self(batch), batch.labels)

    def validation_step(self, batch: Batch) -> None:
        accuracy = (self(batch).argmax(1) == batch.labels).float().mean()
        self.log("val_accuracy", accuracy, batch_size=len(batch.labels), sync_dist=True)

    def on_train_start(self) -> None:
        dataset = getattr(self.trainer.train_dataloader, "dataset", None)
        words = getattr(getattr(dataset, "dataset", dataset), "words", self.reader.words)  # Through a Subset.
        if words != self.reader.words:
            raise InputError(f"the data has the words {words}, but the reader has {self.reader.words}")

    def train_dataloader(self) -> DataLoader:
        if self.hparams["components"] != ["classifier"]:
            raise InputError("components: tuning the tracker or the encoder needs a loader of mouth crops")
        features = self.reader.prepare_features(self.reader.require_training_sets()[0])
        word_ids = {word: index for index, word in enumerate(self.reader.words)}
        samples = [
            (index, word_ids[e.word]) for index, e in enumerate(features.entries) if e.word in word_ids
        ]

        def collate(batch: list[tuple[int, int]]) -> Batch:
            indices, labels = torch.tensor(batch).T
            return Batch(features=features.get_batch(indices), labels=labels)

        return DataLoader(samples, batch_size=32, shuffle=True, collate_fn=collate)  # type: ignore[arg-type]

    def configure_optimizers(self) -> Any:
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.Adam(parameters, self.hparams["learning_rate"])

    def to_reader(self, clips: Clips | None = None, device: torch.device | str | None = None) -> LipReader:
        """A new reader with the tuned weights.

        Args:
            clips: the training data. A tuned tracker or encoder changes the features, so the reader is
                trained on these again before it takes the tuned classifier.
        """
        reader = _deserialise_reader(self.hparams["reader"], device)
        if self.hparams["components"] != ["classifier"]:
            if clips is None:
                raise InputError("clips: with a tuned tracker or encoder, give the training data again")
            reader.extractor.module.load_state_dict(self.lips.state_dict())
            if self.encoder and reader.encoder:
                reader.encoder.load_state_dict(self.encoder.state_dict())
            reader.fit(clips)
        if "classifier" in self.hparams["components"]:
            if (reader.words, reader.feature_names) != (self.reader.words, self.reader.feature_names):
                raise InputError("clips: they give other words or features than the tuned classifier's")
            reader.classifier.load_state_dict(dict(self.classifier.state_dict()))
        return reader


def _serialise_reader(reader: LipReader) -> bytes:
    with TemporaryDirectory() as directory:
        reader.save(Path(directory, "model"))
        return Path(directory, "model").read_bytes()


def _deserialise_reader(content: bytes, device: torch.device | str | None) -> LipReader:
    with TemporaryDirectory() as directory:
        Path(directory, "model").write_bytes(content)
        return LipReader.load(Path(directory, "model"), device)
