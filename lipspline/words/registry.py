"""The word classifiers by name."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lipspline.errors import InputError

if TYPE_CHECKING:  # the command line reads the names for --help, which must not wait for torch
    from lipspline.words.classifier import WordClassifier

CLASSIFIERS = {  # name: (module, class)
    "warped": ("default.warped", "WarpedSplineClassifier"),
    "spline": ("papers.spline", "SplineClassifier"),
    "multi-spline": ("papers.multi_spline", "MultiSplineClassifier"),
    "hmm": ("papers.hmm", "HMMClassifier"),
    "rda": ("papers.rda", "RDAClassifier"),
}


def make_classifier(name: str, **options: Any) -> "WordClassifier":
    """Build an unfitted classifier. `classifier.options` holds the `options` that rebuild it."""
    if name not in CLASSIFIERS:
        raise InputError(f"classifier: expected one of {', '.join(CLASSIFIERS)}, got {name!r}")
    module, attribute = CLASSIFIERS[name]
    constructor = getattr(import_module(f"lipspline.words.{module}"), attribute)
    option_names = constructor().options
    if unknown := [option for option in options if option not in option_names]:
        choices = ", ".join(option_names)
        raise InputError(f"not an option of the {name} classifier, which has {choices}", unknown[0])
    return constructor(**options)
