import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from lipspline.data.corpus import list_corpus
from lipspline.data.dataset import ClipDataset, collate
from lipspline.errors import InputError
from lipspline.experiments.datamodule import ClipDataModule
from lipspline.experiments.splits import make_splits
from lipspline.parallel.trainer import isolate_lightning


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    """2 speakers × 2 words × 4 takes, in which a clip's grey level is its number."""
    root = tmp_path_factory.mktemp("corpus")
    for clip in range(16):
        word = root / f"s{clip // 8}" / f"w{clip // 4 % 2}"
        word.mkdir(parents=True, exist_ok=True)
        np.save(word / f"{clip}.npy", np.full((5 + clip % 3, 16, 16), clip, np.uint8))
    return root


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.clip_ids = {"train": [], "val": [], "test": []}

    def record(self, stage, batch):
        self.clip_ids[stage] += batch.video[:, 0, 0, 0, 0].tolist()
        return self.weight.square()

    def training_step(self, batch):
        return self.record("train", batch)

    def validation_step(self, batch):
        self.record("val", batch)

    def test_step(self, batch):
        self.record("test", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("val_per_word", [0, 1])
def test_a_trainer_sees_the_split_that_evaluate_draws(corpus_directory, val_per_word):
    data, model = (
        ClipDataModule(corpus_directory, split=2, seed=5, val_per_word=val_per_word, batch_size=3),
        Recorder(),
    )
    with isolate_lightning():
        trainer = Trainer(accelerator="cpu", max_epochs=1, barebones=True)
        trainer.fit(model, data)
        trainer.test(model, data, verbose=False)
    corpus = SimpleNamespace(entries=list_corpus(corpus_directory), digests=list(map(str, range(16))))
    expected = torch.cat([block.clips[block.test[2]] for block in make_splits(corpus, seed=5).blocks])
    assert model.clip_ids["test"] == expected.tolist() and len(model.clip_ids["val"]) == 2 * val_per_word
    assert sorted(clip for clips in model.clip_ids.values() for clip in clips) == list(range(16))


@pytest.mark.parametrize("fraction", [0.5, 1])
def test_each_speaker_is_left_out_in_turn(corpus_directory, fraction):
    data = ClipDataModule(corpus_directory, "speaker-independent", train_fraction=fraction, split=1)
    assert data.test_set.indices == list(range(8, 16))
    assert len(data.train_set) == 8 * fraction and max(data.train_set.indices) < 8


@pytest.mark.parametrize("options", [{"protocol": "leave-one-take-out", "split": 4}, {"val_per_word": 4}])
def test_invalid_split_options_are_refused(corpus_directory, options):
    with pytest.raises(InputError):
        ClipDataModule(corpus_directory, **options)


def test_lightning_shards_the_length_buckets_across_ranks(corpus_directory, monkeypatch):
    strategy = "lightning.pytorch.strategies.SingleDeviceStrategy"
    monkeypatch.setattr(f"{strategy}.is_distributed", True, raising=False)
    clip_ids = []
    for rank in range(2):
        sampler_options = {"num_replicas": 2, "rank": rank}
        monkeypatch.setattr(Trainer, "distributed_sampler_kwargs", sampler_options)
        model, data = Recorder(), ClipDataModule(corpus_directory, batch_size=3)
        with isolate_lightning():
            Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(model, data)
        clip_ids.append(model.clip_ids["train"])
    assert (
        len(clip_ids[0]) == len(clip_ids[1]) and sorted(clip_ids[0] + clip_ids[1]) == data.train_set.indices
    )


UNGUARDED_SCRIPT = """
import sys
from lipspline.data.dataset import ClipDataset, clip_loader
from lipspline.experiments.datamodule import ClipDataModule

invert = lambda frames: 255 - frames
for loader in (
    clip_loader(ClipDataset(sys.argv[1], transform=invert), 4, num_workers=1),
    ClipDataModule(sys.argv[1], transform=invert, num_workers=1).train_dataloader(),
):
    print(sum(int((batch.video[:, 0, 0, 0, 0] >= 240).sum()) for batch in loader))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_workers_accept_a_lambda_in_a_script_without_a_main_guard(corpus_directory, tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, tmp_path / "script.py", corpus_directory]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.stdout.split(), result.stderr) == (["16", "8"], "")


def test_collate_is_a_collator_for_the_transformers_trainer(corpus_directory, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    class Classifier(torch.nn.Linear):
        def forward(self, video, lengths, times, labels, speakers):
            logits = super().forward(video[:, 0, 0, 0, :1].float() / 4 % 2 - 0.9)
            return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

    dataset = ClipDataset(corpus_directory)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=15, learning_rate=0.3, use_cpu=True, save_strategy="no", disable_tqdm=True
    )
    trainer = transformers.Trainer(Classifier(1, 2), arguments, data_collator=collate, train_dataset=dataset)
    trainer.train()
    output = trainer.predict(dataset)
    assert output.predictions.argmax(1).tolist() == output.label_ids.tolist() == dataset.labels
