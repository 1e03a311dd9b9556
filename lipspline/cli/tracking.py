"""The commands that track and crop lips, and fit shape models."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lipspline.cli.models import print_saved
from lipspline.cli.options import (
    Data,
    DistributedOptions,
    Json,
    Output,
    Overwrite,
    RecipeName,
    ShapeFile,
    SkipBad,
    VideoOptions,
    suggest_skip_bad,
)
from lipspline.cli.output import (
    exit_on_errors,
    print_json,
    print_lines,
    print_skipped,
    print_table,
    show_progress,
)
from lipspline.conventions import DEFAULT_FPS, format_count
from lipspline.recipes import get_recipe

_MIN_TRACKED_FRACTION = 0.8  # `crop` names each clip with a smaller fraction of tracked frames.


def track(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Clips and stills.")],
    video: VideoOptions,
    overlay: Annotated[
        Path | None, Option(metavar="DIR", help="Save each input here, with its contours drawn on.")
    ] = None,
    recipe: RecipeName = "default",
    shape_model: ShapeFile = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Trace the outer and inner lips in each frame."""
    from lipspline.pipeline.tracking import track_clips

    extractor = video.extractor(get_recipe(recipe), shape_model)(device=video.device)
    with show_progress("Tracking") as progress:
        tracks, errors = track_clips(inputs, overlay, extractor, overwrite, progress)
    if as_json:
        print_json([tracked_clip.to_json() for tracked_clip in tracks])
    else:
        rows = [
            [
                clip,
                f"{int((lips.weights > 0).sum()):,} of {format_count(len(lips.times), 'frame')} tracked",
                f"confidence {lips.confidence.mean():.2f}",
                str(overlay_path or ""),
            ]
            for clip, lips, overlay_path in tracks
        ]
        print_table(rows, left=4)
    exit_on_errors(errors)


def crop(
    inputs: Annotated[
        list[Path], Argument(metavar="INPUT...", help="Videos, directories of them, or manifests.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="It mirrors the inputs' directories.")
    ],
    video: VideoOptions,
    distributed: DistributedOptions,
    size: Annotated[int, Option(metavar="PIXELS", help="The side of the crops.")] = 96,
    fps: Annotated[float, Option(metavar="RATE", help="Their frames a second.")] = DEFAULT_FPS,
    mouth_width: Annotated[
        float | None, Option(metavar="PIXELS", help="Of the average mouth. By default 45 in 96.")
    ] = None,
    contours: Annotated[
        bool, Option("--contours", help="Also save the lips' contours in each crop.")
    ] = False,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Save steady, upright mouth videos with their audio. A killed run resumes."""
    from lipspline.pipeline.cropping.cropper import MouthCropper
    from lipspline.pipeline.cropping.run import crop_videos

    cropper = MouthCropper(size, fps, mouth_width, contours, **vars(video))
    with show_progress("Cropping", distributed.leads) as progress:
        result = crop_videos(
            inputs,
            output,
            cropper,
            skip_bad=True,
            **vars(distributed),
            progress=progress,
            overwrite=overwrite,
        )
    fatal_errors = result.errors if not (skip_bad and result.crops) else []
    if not distributed.leads:
        raise SystemExit(1 if fatal_errors else 0)
    if as_json:
        print_json(result.to_json())
    elif result.crops:
        resumed_count = sum(clip.tracked is None for clip in result.crops)
        resumed = f", of which {resumed_count:,} were there already" if resumed_count else ""
        print_lines(f"Cropped {format_count(len(result.crops), 'clip')} into {output}{resumed}")
        for source, _, tracked in result.crops:
            if tracked is not None and tracked < _MIN_TRACKED_FRACTION:
                print_lines(
                    f"{source}: the mouth was lost, and interpolated, in {1 - tracked:.0%} of the frames"
                )
        print_skipped([] if fatal_errors else result.errors)
    exit_on_errors(fatal_errors)


def extract(
    data: Data,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help=".csv, .tsv, .npz, or else safetensors.")
    ],
    video: VideoOptions,
    distributed: DistributedOptions,
    recipe: Annotated[str | None, Option(metavar="NAME", help="Whose features to measure.")] = None,
    landmarks: Annotated[bool, Option("--landmarks", help="Write the contours as the features.")] = False,
    sentences: Annotated[
        bool, Option("--sentences", help="Take whole sentences with their transcripts, not cut words.")
    ] = False,
    shape_model: ShapeFile = None,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Track clips, with labels or without, and save their features. A killed run resumes."""
    from lipspline.data.copies import filed_under_two_words
    from lipspline.reader.extraction import extract_features

    with (
        show_progress("Tracking", distributed.leads) as progress,
        suggest_skip_bad(skip_bad, distributed.leads),
    ):
        features = extract_features(
            data,
            output,
            recipe=recipe,
            landmarks=landmarks,
            sentences=sentences,
            shape_model=shape_model,
            skip_bad=skip_bad,
            overwrite=overwrite,
            progress=progress,
            **vars(video),
            **vars(distributed),
        )
    if distributed.leads:
        notes = filed_under_two_words(features)
        print_saved("Measured", features, {"features": str(output)}, as_json, notes=notes)
        print_lines(*([] if as_json else notes))


def fit_shape(
    images: Annotated[Path, Argument(metavar="DIR", help="Images, each with an iBUG .pts file.")],
    output: Output,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Build shape and profile models from your own labelled images."""
    from lipspline.pipeline import shape_fitting

    with show_progress("Fitting") as progress:
        count = shape_fitting.fit_shape(images, output, overwrite, progress)
    if as_json:
        print_json({"shape_model": str(output), "images": count})
    else:
        print_lines(f"Fitted on {format_count(count, 'image')}. Saved {output}; name it with --shape-model")


def plot_modes(
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="A .png, .svg or .pdf.")],
    shape_model: ShapeFile = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw the modes of a shape model."""
    from lipspline.experiments import mode_plot
    from lipspline.pipeline.extractor import load_shape_models
    from lipspline.vision.shapes import ShapeModels

    mode_plot.plot_modes(
        output, load_shape_models(shape_model) if shape_model else ShapeModels.default(), overwrite
    )
    print_lines(f"Saved {output}")
