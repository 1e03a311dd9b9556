"""The command that pretrains an encoder."""

from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lipspline.cli.options import (
    DistributedOptions,
    Json,
    Output,
    Overwrite,
    SkipBad,
    VideoOptions,
    suggest_skip_bad,
)
from lipspline.cli.output import print_json, print_lines, print_skipped, show_progress
from lipspline.conventions import Progress
from lipspline.recipes import get_recipe


def pretrain(
    videos: Annotated[list[Path], Argument(metavar="VIDEO...", help="Videos, directories or manifests.")],
    output: Output,
    video: VideoOptions,
    distributed: DistributedOptions,
    speech_model: Annotated[
        str | None, Option(metavar="NAME", help="Take targets from Whisper, such as openai/whisper-tiny.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="By default, 50 for each minute of video.")] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Fixes the initial weights and the batches.")] = 0,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train an encoder for --encoder on unlabelled video with audio. A killed run resumes."""
    from lipspline.training.pretraining import pretrain_encoder

    with ExitStack() as bars, suggest_skip_bad(skip_bad, distributed.leads):

        @cache
        def open_bar(stage: str) -> Progress:
            bars.close()
            return bars.enter_context(show_progress(stage, distributed.leads))

        result = pretrain_encoder(
            videos,
            output,
            speech_model=speech_model,
            steps=steps,
            seed=seed,
            skip_bad=skip_bad,
            overwrite=overwrite,
            make_extractor=video.extractor(get_recipe(), None),
            device=video.device,
            devices=distributed.devices,
            num_nodes=distributed.num_nodes,
            progress=lambda stage, done, total: open_bar(stage)(done, total),
        )
    if as_json and distributed.leads:
        summary = {name: value for name, value in result._asdict().items() if name != "encoder"}
        print_json(summary | {"output": str(output), "skipped": list(map(str, result.skipped))})
    elif distributed.leads:
        print_skipped(result.skipped)
        print_lines(
            *(f"Corrected {name}: audio delay {delay:+.2f} s" for name, delay in result.audio_delays.items()),
            f"Held-out lips match their own audio among {result.candidate_count} candidates "
            f"in {result.match_accuracy:.0%} of cases (chance: {1 / result.candidate_count:.0%}).",
            f"Pretrained on {result.seconds / 60:.1f} minutes of video. Saved {output}",
        )
