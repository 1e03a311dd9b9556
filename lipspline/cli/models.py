"""The commands that make, change and describe a model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from lipspline.cli.options import (
    Data,
    Device,
    EncoderFile,
    Json,
    ModelFile,
    Output,
    Overwrite,
    ShapeFile,
    SkipBad,
    VideoOptions,
    WordModelOptions,
    suggest_skip_bad,
)
from lipspline.cli.output import print_json, print_lines, print_skipped, print_table, show_progress
from lipspline.conventions import IGNORE_LABEL, format_count
from lipspline.errors import InputError, add_error_context
from lipspline.recipes import get_recipe

if TYPE_CHECKING:
    from lipspline.data.features import FeatureSet
    from lipspline.reader.data_source import DataSource
    from lipspline.reader.lip_reader import LipReader

SeveralData = Annotated[
    list[Path],
    Argument(
        metavar="DATA...", help="Directories of speaker/word/clip or word/clip, manifests, or features."
    ),
]


def train(
    data: SeveralData,
    output: Output,
    word_model: WordModelOptions,
    video: VideoOptions,
    encoder: EncoderFile = None,
    shape_model: ShapeFile = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Fixes the random choices in training.")] = 0,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train a model on a few clips of each word."""
    from lipspline.reader.lip_reader import LipReader

    source = _open_data("train", data, output, overwrite, encoder, shape_model, video.detector)
    try:
        name = word_model.recipe or source.recipe or "default"
        recipe = get_recipe(name, word_model.classifier, **word_model.parse_classifier_options())
        recipe.build()
    except TypeError as error:
        raise InputError(f"a name or a value does not suit the classifier ({error})", "--option") from error
    options = {"features": word_model.features, "encoder": encoder, "shape_models": shape_model, "seed": seed}
    reader = LipReader(recipe, **options, **vars(video))  # type: ignore[arg-type]
    _run_training(reader.fit, source, skip_bad, output, overwrite)
    _print_summary("Trained on", reader, output, as_json, words=reader.words)


def add(
    model: ModelFile,
    data: SeveralData,
    output: Output,
    video: VideoOptions,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Add new words, more clips of known ones, or corrections to a model."""
    from lipspline.reader.lip_reader import LipReader

    reader = LipReader.load(model, **vars(video))
    with add_error_context(model):
        reader.require_training_sets()
    source = _open_data("add", data, output, overwrite, model, video.detector)
    _run_training(reader.add, source, skip_bad, output, overwrite)
    _print_summary("Added", reader, output, as_json, vocabulary=reader.words)


def adapt(
    model: ModelFile,
    data: Data,
    output: Output,
    video: VideoOptions,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Adapt a model to one new speaker, from a clip or two a word."""
    from lipspline.reader.lip_reader import LipReader

    reader = LipReader.load(model, **vars(video))
    source = _open_data("adapt", [data], output, overwrite, model, video.detector)
    _run_training(reader.adapt, source, skip_bad, output, overwrite)
    _print_summary("Adapted to", reader, output, as_json)


def remove(
    model: ModelFile,
    output: Output,
    words: Annotated[list[str] | None, Argument(metavar="[WORD]...", help="The words to forget.")] = None,
    clips: Annotated[
        list[str] | None,
        Option("--clip", metavar="CLIP", help="A file, or a clip's number or name in info. Repeatable."),
    ] = None,
    device: Device = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Remove words or single clips from a model."""
    if not (words or clips):
        raise BadParameter("give words, or --clip", param_hint="WORD...")
    from lipspline.data.storage.outputs import check_output
    from lipspline.reader.lip_reader import LipReader

    reader = LipReader.load(model, device)
    check_output(output, "model", [model], overwrite)
    with add_error_context(model), show_progress("Training") as progress:
        reader.remove(words or (), clips or (), progress)
    reader.save(output, overwrite)
    if as_json:
        print_json({"model": str(output), "vocabulary": reader.words})
    else:
        clip_count = format_count(len(reader.training_sets[0]), "clip")
        print_lines(f"Kept {clip_count} of {format_count(len(reader.words), 'word')}. Saved {output}")


def info(
    model: ModelFile,
    all_clips: Annotated[
        bool, Option("--clips", help="List every clip, not only the doubtful ones.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List a model's words, their clips, and the clips whose labels are doubtful."""
    from lipspline.reader.lip_reader import LipReader

    description = LipReader.load(model, "cpu").describe()
    if as_json:
        print_json(description)
        return
    encoder = ", with an encoder" if description["encoder"] else ""
    print_lines(f"Recipe {description['recipe']}, {description['classifier']} classifier{encoder}", "")
    word_rows = ([word, str(count or "")] for word, count in description["words"].items())
    print_table([["Word", "Clips"], *word_rows])
    if clips := [clip for clip in description["clips"] if all_clips or clip["resembles"]]:
        columns = "number", "clip", "speaker", "label", "resembles"
        print_lines("", "Clips:" if all_clips else "Doubtful clips, which remove --clip can drop:")
        clip_rows = ([str(clip[column] or "") for column in columns] for clip in clips)
        print_table([[column.capitalize() for column in columns], *clip_rows], left=len(columns))


def export(
    model: ModelFile,
    output: Output,
    height: Annotated[int, Option(metavar="PIXELS", help="Of the mouth crops that it will be given.")] = 96,
    width: Annotated[int, Option(metavar="PIXELS", help="Of those crops.")] = 96,
    fps: Annotated[
        float | None, Option(metavar="RATE", help="Their frames a second. By default the training clips'.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write a model as ONNX: from a clip of mouth crops, of any length, to its words' probabilities."""
    from lipspline.data.storage.outputs import check_output
    from lipspline.exporting import KIND, export_onnx
    from lipspline.reader.lip_reader import LipReader

    reader = LipReader.load(model, "cpu")
    check_output(output, KIND, [model], overwrite)
    fps = reader.extractor.fps if fps is None else fps
    export_onnx(reader, output, (height, width), fps, overwrite)
    if as_json:
        print_json({"onnx": str(output), "words": reader.words, "height": height, "width": width, "fps": fps})
    else:
        print_lines(f"Saved {output}. It takes uint8 (frames, 3, {height}, {width}) at {fps:.4g} frames/s")


def _open_data(
    job: str, data: Sequence[Path], output: Path, overwrite: bool, *other_inputs: Path | None
) -> "DataSource":
    from lipspline.data.storage.outputs import check_output
    from lipspline.reader.data_source import DataSource

    source = DataSource(data, f"{job} {output.resolve()}")
    check_output(output, "model", [*source.input_paths, *other_inputs], overwrite)
    return source


def _run_training(
    method: Callable[..., "LipReader"], source: "DataSource", skip_bad: bool, output: Path, overwrite: bool
) -> None:
    with show_progress("Training") as progress, suggest_skip_bad(skip_bad):
        reader = method(source, progress=progress, skip_bad=skip_bad)
    reader.save(output, overwrite)
    source.remove_cache()


def _print_summary(verb: str, reader: "LipReader", model: Path, as_json: bool, **json_fields: Any) -> None:
    from lipspline.data.copies import filed_under_two_words

    assert reader.summary
    features, notes = reader.summary
    notes = notes + filed_under_two_words(features)
    print_saved(verb, features, {"model": str(model)}, as_json, notes=notes, **json_fields)
    print_lines(*([] if as_json else notes))


def print_saved(
    verb: str, features: "FeatureSet", saved: dict[str, Any], as_json: bool, **json_fields: Any
) -> None:
    """Print what went into the one file of `saved`. `json_fields` may give other `words`."""
    words = json_fields.pop("words", [word for word in features.words if word != IGNORE_LABEL])
    if as_json:
        labels = {"words": words, "speakers": features.speakers, "skipped": list(map(str, features.skipped))}
        print_json({**saved, "clips": len(features), **labels, **json_fields})
        return
    of_words = f" of {format_count(len(words), 'word')}" if words else ""
    print_lines(
        f"{verb} {format_count(len(features), 'clip')}{of_words} by "
        f"{format_count(len(features.speakers), 'speaker')}. Saved {', '.join(saved.values())}"
    )
    print_skipped(features.skipped)
