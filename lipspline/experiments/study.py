"""What all experiments share: loading their data, running trials, and recording how to repeat the run."""

import csv
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import compress, groupby, product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lipspline import __version__
from lipspline.conventions import Progress, format_count
from lipspline.data.corpora.entry import Entry
from lipspline.data.features import FeatureSet
from lipspline.data.storage.outputs import check_output, open_output
from lipspline.data.storage.paths import find_corpus_root, relativize_errors, relativize_path
from lipspline.data.storage.tables import escape_cell, read_text
from lipspline.devices import choose_device
from lipspline.encoder import ENCODER_FEATURE_NAMES, append_encoder_features, load_encoder
from lipspline.errors import InputError
from lipspline.experiments.trial import UNTESTED, Trial
from lipspline.parallel.distributed import run_distributed
from lipspline.parallel.launch import is_main_process
from lipspline.pipeline.extractor import Extractor
from lipspline.reader.data_source import Data, DataSource
from lipspline.recipes import Recipe, get_recipe, parse_feature_patterns

RecipeSpec = str | Recipe | Mapping[str, Any]  # a name, a recipe, or `Recipe.to_json()`
METHOD_COLUMNS = ("train_per_word", "recipe", "classifier")
_CLIP_COLUMNS = ("split", "fold", "path", "start", "end", "speaker", "word", "trained", "prediction")
_CONFIG_DEFAULTS: dict[str, Any] = {"framing": "auto", "face": "speaker", "skip_bad": False}
_CONFIG_DEFAULTS |= dict.fromkeys(["shape_model", "detector", "data_digest"])


class Study:
    """One run of an experiment. `config` collects the arguments that repeat it.

    `options` are those that the commands share, with three additions. Any others go to the classifier.

    Args:
        progress: called with the work done and the total, for each stage in turn.
        logger: Lightning loggers, which receive the settings and the accuracies.
        data_digest: that of an earlier result. Other data is then refused.
    """

    def __init__(self, command: str, data: Data | DataSource, **options: Any) -> None:
        self.command = command
        self.overwrite = options.pop("overwrite", False)
        self.device = choose_device(options.pop("device", None))
        self.devices, self.num_nodes = options.pop("devices", 1), options.pop("num_nodes", 1)
        self.progress: Progress | None = options.pop("progress", None)
        self.logger, self.log_dir = options.pop("logger", None), options.pop("log_dir", None)
        self.source = data if isinstance(data, DataSource) else DataSource(data, job=command)
        self.config = {name: options.pop(name, default) for name, default in _CONFIG_DEFAULTS.items()}
        self.config["data"] = self.source.paths or None
        self.classifier_options = options
        self.is_main_process = self.devices * self.num_nodes == 1 or is_main_process()
        self.corpus_root = find_corpus_root(entry.path for entry in self.source.entries)
        self.skipped: tuple[InputError, ...] = ()
        self._distribution = self.device, self.devices, self.num_nodes, self.progress

    def refuse_options(self, purpose: str) -> None:
        if self.classifier_options:
            raise InputError(f"does not apply to {purpose}", next(iter(self.classifier_options)))

    def check_outputs(self, **paths: str | Path | list[Path] | None) -> None:
        """Apply the output policy to the paths of each kind of output, before the work."""
        inputs = [*self.source.input_paths, *self._get_input_files().values()]
        for kind, value in paths.items():
            for path in value if isinstance(value, list) else filter(None, [value]):
                check_output(path, kind, inputs, self.overwrite)

    def _get_input_files(self) -> dict[str, str | Path]:
        names = ("shape_model", "detector", "encoder", "model", "grammar")
        return {name: self.config[name] for name in names if isinstance(self.config.get(name), str | Path)}

    def resolve_recipe(
        self, recipe: RecipeSpec | None, classifier: str | None, features: str | Sequence[str] | None
    ) -> Recipe:
        """Return `recipe` with this classifier and these columns. By default it is the saved features'."""
        if recipe is None or isinstance(recipe, str):
            recipe = get_recipe(recipe or self.source.recipe or "default")
        elif not isinstance(recipe, Recipe):
            recipe = Recipe.from_json(recipe)
        if classifier not in (None, recipe.classifier):
            recipe = replace(get_recipe(recipe.vision, classifier), name=recipe.name, columns=recipe.columns)
        columns = parse_feature_patterns(features)
        self.config["features"] = columns and list(columns)
        if columns:
            recipe = replace(recipe, columns=columns)
            self.source.select_columns(recipe)
        return recipe

    def apply_options(self, recipes: Sequence[Recipe]) -> list[Recipe]:
        """Give each classifier those of the options that it has, and make all its defaults explicit."""
        known_names = {name for recipe in recipes for name in recipe.build().options}
        resolved = []
        for recipe in recipes:
            other_names = known_names - set(recipe.build().options)
            options = {key: value for key, value in self.classifier_options.items() if key not in other_names}
            try:
                options = replace(recipe, options=recipe.options | options).build().options
            except TypeError as error:
                raise InputError(f"an option does not suit it: {error}", recipe.classifier) from error
            resolved.append(replace(recipe, options=json.loads(json.dumps(options))))
        return resolved

    def load_features(self, recipes: Sequence[Recipe]) -> dict[str, FeatureSet]:
        """Extract features once for each `Recipe.vision`, and keep the clips that all of them could use."""
        shape_models = self.config["shape_model"]
        settings = {name: self.config[name] for name in ("framing", "detector", "face")}
        factories = {}
        for recipe in recipes:
            factory = partial(Extractor, recipe.vision, shape_models, **settings)
            factories[recipe.vision] = factory
            self.source.check_recipe(recipe, factory(device="cpu"), same_weights=shape_models is not None)
        return dict(zip(factories, self.extract(self.source, factories.values()), strict=True))

    def extract(self, source: DataSource, factories: Iterable[Any]) -> list[FeatureSet]:
        """Load `source` with each extractor factory, and record the skipped clips and the data's digest."""
        skip_bad = self.config["skip_bad"]
        loaded = [source.load_features(factory, skip_bad, *self._distribution) for factory in factories]
        errors = {str(error): error for features in loaded for error in features.skipped}
        self.skipped = relativize_errors(errors.values(), self.corpus_root)
        if errors and len(loaded) > 1:
            usable = set.intersection(*(set(features.entries) for features in loaded))
            loaded = [each.select([i for i, e in enumerate(each.entries) if e in usable]) for each in loaded]
        labels = [(e.word, e.speaker, e.start, e.end, e.text, e.split) for e in self.source.entries]
        digest = hashlib.sha256(json.dumps([loaded[0].digests, labels]).encode()).hexdigest()[:32]
        if self.config["data_digest"] not in (None, digest):
            raise InputError("the clips or labels have changed; to go on, delete the config's data_digest")
        self.config["data_digest"] = digest
        return loaded

    def select_features(self, features: FeatureSet, recipe: Recipe) -> FeatureSet:
        """Select the recipe's columns, followed by those of the encoder in the config, if any."""
        if (encoder := load_encoder(self.config["encoder"])) is None:
            return recipe.select(features)
        names = dict.fromkeys([*recipe.select(features).feature_names, *ENCODER_FEATURE_NAMES])
        encoded = append_encoder_features(features, deepcopy(encoder).to(self.device))
        return encoded.select_columns(list(names))

    def run_trials(self, trials: Sequence[Trial]) -> dict[str, Tensor]:
        """Return by trial key the predicted labels `(V, S, N)`, with `UNTESTED` for the other clips."""
        if trials and trials[0].splits.protocol == "given":
            return {trial.key: trial.predict_given_split(self.device) for trial in trials}
        from lipspline.experiments.runner import run_trials  # Importing Lightning takes seconds.

        trials = list({trial.key: trial for trial in trials}.values())
        cache_path = self.source.cache if len(trials) > 1 and self.source.paths else None
        digest = _hash_frames(trials) + self.config["data_digest"] if cache_path else ""
        shards = run_distributed(partial(run_trials, trials, cache_path, digest), *self._distribution)
        keys = [trial.key for trial in trials]
        return {key: torch.stack(torch.broadcast_tensors(*(s[key] for s in shards))).amax(0) for key in keys}

    def relativize(self, entry: Entry) -> Entry:
        return replace(entry, path=relativize_path(entry.path, self.corpus_root))

    def list_duplicates(self, features: FeatureSet) -> tuple[str, ...]:
        """Return the names of the clips that take part in no split, since they repeat an earlier clip."""
        is_duplicate = (features.originals != torch.arange(len(features))).tolist()
        return tuple(self.relativize(entry).name for entry in compress(features.entries, is_duplicate))

    def get_provenance(self) -> dict[str, Any]:
        """Return the JSON keys of every result. `config` holds the arguments that repeat the run."""
        config = self.config | {name: Path(value) for name, value in self._get_input_files().items()}
        return {
            "command": self.command,
            "version": __version__,
            "torch_version": str(torch.__version__),
            "device": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu",
            "data_digest": self.config["data_digest"],
            "config": json.loads(json.dumps(config, default=_serialise_setting)),
            "skipped": list(map(str, self.skipped)),
        }

    def write_predictions(
        self, path: str | Path, trials: Mapping[tuple[Any, ...], Trial], predicted: Mapping[str, Tensor]
    ) -> None:
        """Write a CSV row for each trial, split and clip. The keys of `trials` fill `METHOD_COLUMNS`."""
        clips = []
        for entry in map(self.relativize, next(iter(trials.values())).features.entries):
            name, speaker, word = map(escape_cell, (entry.path.as_posix(), entry.speaker, entry.word))
            clips.append((name, entry.start, entry.end, speaker, word))
        with (
            open_output(path, "predictions", self.overwrite) as temporary,
            temporary.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
        ):
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow([*METHOD_COLUMNS, *_CLIP_COLUMNS])
            for (size, recipe, classifier), trial in trials.items():
                method = size, escape_cell(recipe), classifier
                words = [*map(escape_cell, trial.features.words), ""]  # `UNTESTED` selects the last.
                for row, (fold, block) in product(range(len(trial.splits)), enumerate(trial.splits.blocks)):
                    labels = predicted[trial.key][0, row, block.clips].where(block.test[row], UNTESTED)
                    table = torch.stack([block.clips, block.train[row], labels], 1)
                    for index, is_trained, label in table.tolist():
                        writer.writerow([*method, row, fold, *clips[index], is_trained, words[label]])

    def finish(self, metrics: Sequence[dict[str, float]] = ()) -> None:
        """Log the settings and one step for each of `metrics`, and delete the resume cache."""
        loggers = list(self.logger) if isinstance(self.logger, Sequence) else [self.logger]
        if self.log_dir is not None:
            from lightning.pytorch.loggers import CSVLogger

            loggers.append(CSVLogger(self.log_dir, name=self.command))
        for logger in filter(None, loggers):
            logger.log_hyperparams(self.get_provenance())
            for step, values in enumerate(metrics):
                logger.log_metrics(values, step=step)
            logger.finalize("success")
        self.source.remove_cache()


def read_config(path: str | Path, command: str) -> dict[str, Any]:
    """Return the arguments that repeat the run of `command` whose JSON result is at `path`."""
    try:
        result = json.loads(read_text(Path(path)))
        if result["command"] == command:
            return dict(result["config"])
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"expected the JSON result of lipspline {command}, 0.4 or later", path) from error
    raise InputError(f"it is a result of {result['command']}, not of {command}", path)


def describe_features(names: Sequence[str]) -> str:
    """Abbreviate numbered names, as in "5 features: width, height, shape1 to shape3"."""
    runs = (list(run) for _, run in groupby(names, lambda name: re.sub(r"[\d.].*", "*", name)))
    listed = ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(run) for run in runs)
    return f"{format_count(len(names), 'feature')}: {listed}"


def _serialise_setting(value: Any) -> Any:
    """An absolute path becomes relative to the working directory, or else its file name."""
    if isinstance(value, Path):
        return (relativize_path(value, Path.cwd()) if value.is_absolute() else value).as_posix()
    return value.to_json() if isinstance(value, Recipe) else f"<{type(value).__name__}>"


def _hash_frames(trials: Sequence[Trial]) -> str:
    feature_sets = {(trial.recipe.vision, trial.features.feature_names): trial.features for trial in trials}
    digest = hashlib.sha256()
    for features in feature_sets.values():
        for indices in features.iter_batch_indices():
            for field in features.get_batch(indices):
                digest.update(field.numpy().data)
    return digest.hexdigest()
