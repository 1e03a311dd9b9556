"""Word accuracy on unseen speakers of AVLetters, before and after fine-tuning.

python benchmarks/fine_tuning.py [--quick]

Half of the speakers train and the other half are tested, both ways round.
"""

import argparse
import os
from collections import defaultdict
from pathlib import Path

import torch
from reporting import print_table

from lipspline import Extractor, FineTuningModule, LipReader
from lipspline.data.corpus import list_corpus
from lipspline.data.dataset import ClipDataset, clip_loader
from lipspline.devices import choose_device
from lipspline.parallel.trainer import open_trainer

EPOCH_COUNTS = {"classifier": 5, "tracker": 1}


def run_benchmark(is_quick: bool) -> None:
    entries = list_corpus(Path(os.environ.get("LIPSPLINE_DATA", "data")) / "avletters")
    features = Extractor().extract(entries[:6] + entries[78:84] if is_quick else entries)
    accuracies = defaultdict(list)  # Of each tested speaker.
    for fold in range(1 if is_quick else 2):
        test_mask = features.speaker_ids % 2 == fold
        train, test = features.select(~test_mask), features.select(test_mask)
        readers = {"none": LipReader().fit(train)}
        for component, epoch_count in EPOCH_COUNTS.items():
            torch.manual_seed(0)
            module = FineTuningModule(readers["none"], [component])
            loader = clip_loader(ClipDataset(train.entries), 8) if component == "tracker" else None
            with open_trainer(choose_device(), max_epochs=epoch_count, barebones=True) as trainer:
                trainer.fit(module, loader)
            readers[component] = module.to_reader(train.entries)
        for component, reader in readers.items():
            tested = reader.extractor.extract(test.entries) if component == "tracker" else test
            is_correct = (reader.scores(tested).argmax(1) == tested.labels).float()
            accuracies[component] += [
                100 * is_correct[tested.speaker_ids == i].mean() for i in tested.speaker_ids.unique()
            ]
    rows = [
        [name, f"{sum(values) / len(values):.1f}", f"{min(values):.1f}"]
        for name, values in accuracies.items()
    ]
    print_table("% correct on unseen speakers", ["Tuned", "Mean", "Worst speaker"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tiny run, which only shows that it works")
    run_benchmark(parser.parse_args().quick)
