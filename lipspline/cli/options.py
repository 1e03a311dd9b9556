"""The options that commands share. A dataclass among a command's parameters stands for its fields."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from functools import partial, wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from lipspline.cli.importing import import_and_freeze
from lipspline.errors import BadClipsError, InputError
from lipspline.recipes import RECIPES, Recipe
from lipspline.words.registry import CLASSIFIERS

if TYPE_CHECKING:
    from lipspline.pipeline.extractor import Extractor


Data = Annotated[
    Path,
    Argument(metavar="DATA", help="A directory of speaker/word/clip or word/clip, a manifest, or features."),
]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file written by train, add, remove or adapt.")]
Output = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output file of any kind.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="Leave out bad clips, and list them in the result.")]
RecipeName = Annotated[str, Option("--recipe", metavar="NAME", help=f"One of {', '.join(RECIPES)}.")]
ShapeFile = Annotated[Path | None, Option(metavar="FILE", help="A file written by fit-shape.")]
EncoderFile = Annotated[Path | None, Option(metavar="FILE", help="A file written by pretrain.")]
GrammarFile = Annotated[
    Path | None, Option(metavar="FILE", help="The sentences that may be said: a pattern a line, as a|b c|d.")
]
DetectorFile = Annotated[
    Path | None, Option(metavar="FILE", help="The face detector's weights, if not downloaded.")
]
Device = Annotated[
    str | None, Option(metavar="NAME", help="cpu, cuda or cuda:N. By default CUDA, if there is one.")
]


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as typer needs it, with each dataclass parameter replaced by the fields of that class."""
    parameters = signature(command).parameters
    groups = {
        name: signature(parameter.annotation).parameters
        for name, parameter in parameters.items()
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation)
    }

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        import_and_freeze("torch")  # every command needs it, and --help does not
        for name, fields in groups.items():
            arguments[name] = parameters[name].annotation(**{field: arguments.pop(field) for field in fields})
        command(**arguments)

    flat_parameters = [
        field.replace(kind=Parameter.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for field in groups.get(name, {name: parameter}).values()
    ]
    run_command.__signature__ = Signature(flat_parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat_parameters}
    return run_command


def _parse_option_value(name: str, text: str) -> Any:
    """A number, true, false or none, or several with commas between."""
    try:
        values = json.loads(f"[{text.lower().replace('none', 'null')}]")
    except ValueError:
        values = []
    if not values:
        raise InputError(f"{name}: expected a number like 0.5, numbers like 1,2, true or false, got {text!r}")
    return values if len(values) > 1 else values[0]


@dataclass(frozen=True)
class WordModelOptions:
    recipe: Annotated[
        str | None,
        Option(metavar="NAME", help=f"One of {', '.join(RECIPES)}. A features file names its own."),
    ] = None
    classifier: Annotated[str | None, Option(metavar="NAME", help=f"One of {', '.join(CLASSIFIERS)}.")] = None
    features: Annotated[
        str | None,
        Option(metavar="SET", help="Wang's set I, II or III, or names such as width,shape*."),
    ] = None
    order: Annotated[int | None, Option(metavar="P", help="The splines' order.")] = None
    knots: Annotated[int | None, Option(metavar="Q", help="The splines' interior knots.")] = None
    feature_weights: Annotated[
        str | None, Option(metavar="W,W,...", help="For splines: a weight for each feature.")
    ] = None
    states: Annotated[str | None, Option(metavar="N", help="HMM states; 5,6,7,8 tries each.")] = None
    mixtures: Annotated[str | None, Option(metavar="N", help="Gaussians in an HMM state.")] = None
    deltas: Annotated[bool | None, Option(help="Whether the HMM reads deltas too.")] = None
    option: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Any option of the classifier. Repeatable.")
    ] = None

    def parse_classifier_options(self) -> dict[str, Any]:
        texts = {name: getattr(self, name) for name in ("feature_weights", "states", "mixtures")}
        for setting in self.option or []:
            name, _, text = setting.partition("=")
            texts[name.strip().replace("-", "_")] = text
        options = {name: getattr(self, name) for name in ("order", "knots", "deltas")}
        options = {name: value for name, value in options.items() if value is not None}
        options |= {name: _parse_option_value(name, text) for name, text in texts.items() if text is not None}
        if isinstance(options.get("feature_weights"), int | float):
            options["feature_weights"] = [options["feature_weights"]]
        return options


@dataclass(frozen=True)
class VideoOptions:
    framing: Annotated[
        str, Option(metavar="auto|crop|face", help="Whether frames show a mouth crop or whole faces.")
    ] = "auto"
    detector: DetectorFile = None
    face: Annotated[
        str, Option(metavar="WHICH", help="Of several faces: speaker, largest, left, right or centre.")
    ] = "speaker"
    device: Device = None

    def __post_init__(self) -> None:
        from lipspline.devices import choose_device
        from lipspline.parallel.forks import keep_freed_memory

        keep_freed_memory()
        choose_device(self.device)
        if self.detector and not self.detector.is_file():
            raise InputError("no such file, for --detector", self.detector)

    def extractor(self, recipe: Recipe, shape_model: Path | None) -> "Callable[..., Extractor]":
        """A picklable factory of the recipe's extractor, which takes `device=`."""
        from lipspline.pipeline.extractor import Extractor

        return partial(Extractor, recipe.vision, shape_model, self.framing, self.detector, face=self.face)  # type: ignore[arg-type]


@dataclass(frozen=True)
class DistributedOptions:
    devices: Annotated[int, Option(min=1, metavar="N", help="Devices to use on each machine.")] = 1
    num_nodes: Annotated[int, Option(min=1, metavar="N", help="Machines to use.")] = 1

    @property
    def leads(self) -> bool:
        """Whether this process prints and writes. Unshared commands always do, whatever their SLURM rank."""
        from lipspline.parallel.launch import is_main_process

        return self.devices * self.num_nodes == 1 or is_main_process()


@contextmanager
def suggest_skip_bad(skip_bad: bool, is_main_process: bool = True) -> Iterator[None]:
    """Append the remedy to a list of bad clips. Other processes exit without printing it."""
    try:
        yield
    except BadClipsError as error:
        if not is_main_process:
            raise SystemExit(1) from error
        if not skip_bad:
            error.errors += [InputError("Fix these, or omit them with --skip-bad. Finished clips are kept.")]
        raise
