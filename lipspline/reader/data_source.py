"""The `DATA` of a command: corpora that are still to be tracked, and features that already exist."""

import copy
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import torch

from lipspline.conventions import Progress
from lipspline.data.corpora.entry import DEFAULT_SPEAKER, find_lost_words
from lipspline.data.corpus import Entry, assign_speakers, list_corpus, list_sentences
from lipspline.data.exchange import is_feature_file, open_features
from lipspline.data.features import FeatureSet
from lipspline.data.storage.cache import Cache
from lipspline.data.storage.paths import normalise_name
from lipspline.errors import BadClipsError, InputError
from lipspline.parallel.distributed import map_shards
from lipspline.parallel.shard import DeviceError
from lipspline.pipeline.earlier_trackers import match_tracker
from lipspline.pipeline.extractor import Extractor
from lipspline.reader.labels import assign_labels, unify_labels
from lipspline.recipes import Recipe

Data = str | Path | FeatureSet | Sequence[str | Path | Entry | FeatureSet]


class DataSource:
    """Lists and labels the clips at once, so that settings can be checked before `load_features` tracks them.

    A `word/clip` directory is one speaker, named after it. Spellings are unified by `unify_labels`.

    Args:
        data: one or more directories, manifests and features files, feature sets and entries.
        job: identifies the run. With it, tracked clips stay in the user's cache until `remove_cache`.
        cache: keep them in the directory `CACHE.cache` instead.
        sentences: list whole sentences with their transcripts, as `list_sentences` does.

    Attributes:
        entries: all clips, starting with those of `saved`.
        saved: the features that need no tracking, or None.
        notes: one line for each label that was respelled.
    """

    def __init__(
        self, data: Data, job: str | None = None, cache: Path | None = None, sentences: bool = False
    ) -> None:
        items = [data] if isinstance(data, str | os.PathLike | FeatureSet) else list(data)
        self.paths = [Path(item) for item in items if isinstance(item, str | os.PathLike)]
        self.cache = cache or (_get_cache_path(job, self.paths) if job else None)
        self._listing_errors: list[InputError] = []
        feature_paths = [path for path in self.paths if is_feature_file(path)]
        feature_sets = [*map(open_features, feature_paths), *(x for x in items if isinstance(x, FeatureSet))]
        self.saved = _join_compatible(feature_sets) if feature_sets else None

        entries = [*(self.saved.entries if self.saved else ())]
        entries += [item for item in items if isinstance(item, Entry)]
        list_entries = list_sentences if sentences else list_corpus
        corpus_paths = [path for path in self.paths if path not in feature_paths]
        listings = [(path, list_entries(path, self._listing_errors)) for path in corpus_paths]
        for path, listed_entries in zip(corpus_paths, assign_speakers(listings), strict=True):
            entries += _name_speaker(path, listed_entries)
        self.notes: list[str] = []
        self._set_entries(entries)

    def _set_entries(self, entries: Sequence[Entry], *known_labels: Sequence[str]) -> None:
        self.entries, notes = unify_labels(entries, *known_labels)
        self.notes = [*self.notes, *notes]
        if self.saved:
            self.saved = replace(self.saved, entries=self.entries[: len(self.saved)])

    @property
    def pending_entries(self) -> tuple[Entry, ...]:
        """The clips that `load_features` must track."""
        return self.entries[len(self.saved or ()) :]

    @property
    def digests(self) -> list[str]:
        """As `FeatureSet.digests`. Until a clip is read, only its name identifies it."""
        return [*(self.saved.digests if self.saved else ()), *(entry.name for entry in self.pending_entries)]

    @property
    def recipe(self) -> str | None:
        """The recipe that measured the saved features; None for a corpus and for a user's own features."""
        return self.saved.settings.get("recipe") if self.saved else None

    @property
    def input_paths(self) -> list[Path]:
        """All files and directories that the data comes from, for `check_output`."""
        return [*self.paths, *(entry.path for entry in self.entries)]

    @contextmanager
    def add_error_context(self) -> Iterator[None]:
        """Attribute errors that name no file to this source, if it has exactly one path."""
        try:
            yield
        except InputError as error:
            is_about_data = error.path is None and not isinstance(error, BadClipsError | DeviceError)
            if is_about_data and len(self.paths) == 1:
                error.path = self.paths[0]
            raise

    def select(self, predicate: Callable[[Entry], bool]) -> Self:
        """A copy with only the clips that satisfy `predicate`."""
        selection = copy.copy(self)
        selection.entries = tuple(filter(predicate, self.entries))
        if self.saved:
            indices = [index for index, entry in enumerate(self.saved.entries) if predicate(entry)]
            selection.saved = self.saved.select(indices) if indices else None
        return selection

    def relabel(
        self,
        words: str | Iterable[str] | None,
        speakers: str | Iterable[str] | None,
        known_words: Sequence[str] = (),
        known_speakers: Sequence[str] = (),
    ) -> Self:
        """A copy with any `words` and `speakers` in place of its own, spelled as the known ones are."""
        relabelled = copy.copy(self)
        entries = assign_labels(assign_labels(self.entries, "word", words), "speaker", speakers)
        relabelled._set_entries(entries, known_words, known_speakers)
        return relabelled

    def select_columns(self, recipe: Recipe) -> None:
        """Apply the columns of `--features` to a user's own features, which a recipe would leave whole."""
        if self.saved and not self.saved.settings:
            with self.add_error_context():
                self.saved = self.saved.select_columns(recipe.select_feature_names(self.saved.feature_names))

    def check_recipe(self, recipe: Recipe, extractor: Extractor, same_weights: bool = False) -> None:
        """Raise unless `recipe` suits the saved features, or those that `extractor` will measure.

        With `same_weights`, saved features must come from the shape models and tracker of `extractor`.
        """
        with self.add_error_context():
            if self.saved is None:
                names = recipe.select_feature_names(extractor.module.feature_names)
            else:
                names = recipe.select(self.saved).feature_names
                if same_weights and self.saved.settings and not match_tracker(extractor, self.saved.settings):
                    raise InputError("it was extracted with another shape model or tracker; extract it again")
        if (weights := recipe.options.get("feature_weights")) and len(weights) != len(names):
            raise InputError(f"feature_weights: expected {len(names)} values, received {len(weights)}")

    def load_features(
        self,
        make_extractor: Callable[..., Extractor],
        skip_bad: bool = False,
        device: torch.device | str | None = None,
        devices: int = 1,
        num_nodes: int = 1,
        progress: Progress | None = None,
    ) -> FeatureSet:
        """The saved features, then those that `make_extractor(device=...)` measures on each device.

        With `skip_bad`, the errors of bad clips are returned in `skipped` and not raised.
        """
        if self.saved and not self.pending_entries:
            return self.saved
        extract = partial(_extract_shard, make_extractor, self.cache)
        shards = map_shards(extract, self.pending_entries, device, devices, num_nodes, progress)
        parts = [features for features, _ in shards if features]
        errors = [*self._listing_errors, *(error for _, shard_errors in shards for error in shard_errors)]
        if not parts or (errors and not skip_bad):
            raise BadClipsError(errors or [InputError("there are no clips")])
        if self.saved:
            parts, errors = [self.saved, *parts], [*self.saved.skipped, *errors]
        features = _join_compatible(parts)
        errors += find_lost_words((entry.word for entry in self.entries), features.entries)
        return replace(features, skipped=tuple(errors))

    def remove_cache(self) -> None:
        """Delete this job's tracked clips, once its result is saved."""
        Cache(self.cache, {}).remove()


def _get_cache_path(job: str, paths: Sequence[Path]) -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (no raise)
    key = os.fsencode("\0".join([job, *(str(path.resolve()) for path in paths)]))
    return root / "lipspline" / hashlib.sha256(key).hexdigest()[:16]


def _name_speaker(path: Path, entries: list[Entry]) -> list[Entry]:
    """Name the speaker of a `word/clip` directory after it, so that `add` can tell it from the model's."""
    if not path.is_dir() or any(entry.speaker != DEFAULT_SPEAKER or entry.split for entry in entries):
        return entries
    return [replace(entry, speaker=normalise_name(path.resolve().name)) for entry in entries]


def _join_compatible(parts: Sequence[FeatureSet]) -> FeatureSet:
    keys = "recipe", "weights", "encoder"
    if len({(part.feature_names, *map(part.settings.get, keys)) for part in parts}) > 1:
        raise InputError("the inputs' features differ in columns, recipe or tracker; extract them together")
    return FeatureSet.join(parts)


def _extract_shard(
    make_extractor: Callable[..., Extractor],
    cache: Path | None,
    entries: Sequence[Entry],
    device: torch.device,
    progress: Progress,
) -> tuple[FeatureSet | None, list[InputError]]:
    extractor = make_extractor(device=device)
    try:
        features = extractor.extract(entries, skip_bad=True, cache=cache, progress=progress)
    except BadClipsError as error:
        return None, error.errors
    # Only the errors of clips have a path. Another shard may have clips of a word that this one lost.
    return features, [error for error in features.skipped if error.path]
