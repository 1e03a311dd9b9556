"""Named settings: how the lips are measured, which features are selected, and the classifier."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from lipspline.conventions import FEATURE_SETS, WANG_FEATURES
from lipspline.errors import InputError
from lipspline.words.registry import CLASSIFIERS, make_classifier

if TYPE_CHECKING:  # the command line reads this module for --help, which must not wait for torch
    from lipspline.data.features import FeatureSet
    from lipspline.words.classifier import WordClassifier


_ENCODER_PATTERN = "encoder[0-9]*"  # names of the columns that a `LipEncoder` appends
_PAPER_OPTIONS: dict[str, dict[str, Any]] = {
    "spline": {"order": 4, "knots": 1},
    "multi-spline": {"order": 4, "knots": 3},
    "hmm": {"states": 6, "mixtures": 2},
    "rda": {},
}


@dataclass(frozen=True)
class Recipe:
    """`vision` names the feature extractor; `options` are the constructor arguments of `classifier`.

    `columns` are feature names, in which `*` stands for any text. None means all features.
    """

    name: str
    vision: str
    classifier: str
    options: dict[str, Any] = field(default_factory=dict)
    columns: tuple[str, ...] | None = None

    def build(self, feature_names: Sequence[str] = ()) -> WordClassifier:
        """Return an unfitted word model. Pass the `feature_names` that it will be fitted to, if known."""
        encoder_count = sum(fnmatchcase(name, _ENCODER_PATTERN) for name in feature_names)
        if encoder_count and self.classifier == "warped":
            return make_classifier(self.classifier, **self.options | {"encoder_features": encoder_count})
        return make_classifier(self.classifier, **self.options)

    def select_feature_names(self, feature_names: Sequence[str]) -> tuple[str, ...]:
        """Return those of an extractor's `feature_names` that `columns` selects."""
        if self.columns is None:
            return tuple(feature_names)
        matches = {pattern: [n for n in feature_names if fnmatchcase(n, pattern)] for pattern in self.columns}
        if missing := [pattern for pattern, names in matches.items() if not names]:
            raise InputError(
                f"recipe {self.name}: the features lack {', '.join(missing)}; extract them with this recipe"
            )
        return tuple(name for names in matches.values() for name in names)

    def check_extraction(self, features: FeatureSet) -> None:
        """Reject `features` that were extracted with another recipe."""
        if (other := features.settings.get("recipe", self.vision)) != self.vision:
            raise InputError(
                f"the features were extracted with the recipe {other}, not {self.vision}; "
                "extract them again, or keep their recipe and choose another classifier"
            )

    def select(self, features: FeatureSet) -> FeatureSet:
        """Return `features` with the recipe's columns. Features from another extractor keep all theirs."""
        self.check_extraction(features)
        if self.columns is None or not features.settings:
            return features
        return features.select_columns(self.select_feature_names(features.feature_names))

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Recipe:
        columns = None if fields["columns"] is None else tuple(fields["columns"])
        return cls(fields["name"], fields["vision"], fields["classifier"], dict(fields["options"]), columns)


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("default", "default", "warped"),
        Recipe("wang2008", "wang2008", "spline", _PAPER_OPTIONS["spline"], WANG_FEATURES),
        Recipe(
            "luettin1996",
            "luettin1996",
            "hmm",
            {"states": 6, "mixtures": 1, "deltas": True},
            ("double.mode*", "double.scale"),
        ),
    )
}


def parse_feature_patterns(features: str | Sequence[str] | None) -> tuple[str, ...] | None:
    """Resolve the option `features`: one of Wang's sets, or patterns in a list or separated by commas."""
    if isinstance(features, str):
        return FEATURE_SETS.get(features) or tuple(pattern.strip() for pattern in features.split(","))
    return tuple(features) if features else None


def get_recipe(name: str = "default", classifier: str | None = None, **options: Any) -> Recipe:
    """Return the recipe `name`. `classifier` and `options` change the word model, never the features."""
    if name not in RECIPES:
        raise InputError(f"unknown recipe {name!r}; choose from {', '.join(RECIPES)}")
    base = RECIPES[name]
    classifier = classifier or base.classifier
    if classifier not in CLASSIFIERS:
        raise InputError(f"unknown classifier {classifier!r}; choose from {', '.join(CLASSIFIERS)}")
    defaults = base.options if classifier == base.classifier else _PAPER_OPTIONS.get(classifier, {})
    json_options = json.loads(json.dumps(defaults | options))  # tuples become lists now, not on loading
    return Recipe(name, base.vision, classifier, json_options, base.columns)
