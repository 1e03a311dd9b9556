"""The commands that measure accuracy and speed."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from lipspline.cli.importing import import_and_freeze
from lipspline.cli.options import (
    DetectorFile,
    Device,
    DistributedOptions,
    EncoderFile,
    GrammarFile,
    Json,
    Overwrite,
    ShapeFile,
    SkipBad,
    VideoOptions,
    WordModelOptions,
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
from lipspline.conventions import format_count

if TYPE_CHECKING:
    from lipspline.experiments.evaluation import Evaluation
    from lipspline.experiments.table_formats import Tables

_RUNNER_MODULE = "lipspline.experiments.runner"  # It imports Lightning, which takes seconds.
_MAX_MATRIX_SIZE = 12  # words; a larger confusion matrix does not fit a terminal
_SHOWN_CONFUSION_COUNT = 10
_PROTOCOL_HELP = (
    "speaker-dependent, multi-speaker, speaker-independent, leave-one-take-out, consecutive, given or "
    "adaptation. By default given, if the corpus has its own split, or else speaker-dependent."
)
_DEMO_TEXT = """\
Rendered {clips} clips. These figures are from that rendered corpus; real video is harder.

Contour error  outer {outer_error:.1%}, inner {inner_error:.1%} of the mouth's width
Accuracy       {accuracy:.1%} ({protocol})
New speakers   {new_speaker_accuracy:.1%} (each speaker left out in turn)
Recording      said {said!r}; read {read!r}

Picture        {picture}
Animation      {animation}
Corpus         {corpus}
Model          {model}

Next, read a new clip of {new_word!r}:
  {predict}
Or find the words in the recording:
  {transcribe}"""

TableDirectory = Annotated[
    Path | None, Option("--output", "-o", metavar="DIR", help="Save the result as text, CSV, LaTeX and JSON.")
]


@dataclass(frozen=True)
class StudyOptions:
    data: Annotated[
        Path | None, Argument(metavar="DATA", help="A directory of clips, a manifest, or a features file.")
    ] = None
    config: Annotated[Path | None, Option(metavar="RESULT.json", help="Repeat the run of this result.")] = (
        None
    )
    splits: Annotated[int | None, Option(min=1, metavar="N", help="Random splits; 100 by default.")] = None
    seed: Annotated[int | None, Option(min=0, metavar="N", help="Fixes the splits; 0 by default.")] = None
    log_dir: Annotated[Path | None, Option(metavar="DIR", help="Write Lightning's CSV logs here.")] = None
    shape_model: ShapeFile = None
    skip_bad: SkipBad = False
    overwrite: Overwrite = False


@dataclass(frozen=True)
class EvaluationOptions:
    protocol: Annotated[str | None, Option(metavar="NAME", help=_PROTOCOL_HELP)] = None
    train_fraction: Annotated[
        float | None, Option(metavar="FRACTION", help="The fraction of each word's clips in training.")
    ] = None
    encoder: EncoderFile = None
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page of the results.")] = None
    predictions: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write a row for each clip, split and method.")
    ] = None


def _run_study(function: Callable[..., Any], command: str, *groups: Any, **arguments: Any) -> Any:
    """Call `function` with the options that were given, over those of `--config`. Other ranks exit."""
    from lipspline.experiments.study import read_config

    arguments = {name: value for name, value in arguments.items() if value is not None}
    for group in groups:
        values = {
            f.name: getattr(group, f.name) for f in fields(group) if getattr(group, f.name) != f.default
        }
        if isinstance(group, WordModelOptions):
            values = {name: values[name] for name in values.keys() & {"recipe", "classifier", "features"}}
            values |= group.parse_classifier_options()
        arguments |= values
    if config := arguments.pop("config", None):
        arguments = read_config(config, command) | arguments
    if not arguments.get("data"):
        raise BadParameter("it is missing", param_hint="DATA")
    is_main_process = next(group for group in groups if isinstance(group, DistributedOptions)).leads

    def progress(done: int, total: int) -> None:
        update_bar(done, total)
        if done > 1 and "model" not in arguments:  # The import then overlaps the workers' tracking.
            import_and_freeze(_RUNNER_MODULE)

    with (
        show_progress("Evaluating", is_main_process) as update_bar,
        suggest_skip_bad(arguments.get("skip_bad", False), is_main_process),
    ):
        result = function(**arguments, progress=progress)
    if not is_main_process:
        raise Exit
    return result


def demo(
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="Where to leave the corpus, model and picture.")
    ] = Path("lipspline-demo"),
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Render a small corpus, then track it, train and evaluate."""
    import_and_freeze(_RUNNER_MODULE)
    from lipspline.experiments.demo import run_demo

    result = run_demo(output, device, show_progress)
    if as_json:
        print_json(result)
    else:
        commands = {
            name: shlex.join(["lipspline", name, result["model"], result[key]])
            for name, key in (("predict", "new_clip"), ("transcribe", "recording"))
        }
        print_lines(*(line.format(**result, **commands) for line in _DEMO_TEXT.splitlines()))


def evaluate(
    study: StudyOptions,
    evaluation: EvaluationOptions,
    word_model: WordModelOptions,
    video: VideoOptions,
    distribution: DistributedOptions,
    train_per_word: Annotated[
        int | None, Option(min=1, metavar="N", help="Training clips a word. By default half, up to 10.")
    ] = None,
    model: Annotated[
        Path | None, Option(metavar="FILE", help="Score this trained model on clips or labelled recordings.")
    ] = None,
    threshold: Annotated[
        float | None,
        Option(min=0, max=1, metavar="P", help="With --model: the lowest probability of a word."),
    ] = None,
    sentences: Annotated[
        bool, Option("--sentences", help="Transcribe whole sentences, and give the word error rate.")
    ] = False,
    grammar: GrammarFile = None,
    train_sentences: Annotated[
        int | None, Option(min=1, metavar="N", help="Training sentences. By default four in five.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure word accuracy or word errors on clips left out of training, or score a trained model."""
    from lipspline.experiments.evaluation import Evaluation, evaluate

    options = {"train_per_word": train_per_word, "model": model, "threshold": threshold, "grammar": grammar}
    options |= {"sentences": sentences or None, "train_sentences": train_sentences}
    result = _run_study(evaluate, "evaluate", study, evaluation, word_model, video, distribution, **options)
    details = result.to_json()
    if as_json:
        print_json(details)
        return
    print_lines(*result.summarise())
    if isinstance(result, Evaluation):
        _print_breakdown(result)
    print_skipped([*details["skipped"], *(f"{name}: a duplicate" for name in details.get("duplicates", ()))])


def _print_breakdown(result: "Evaluation") -> None:
    print_lines("")
    if len(result.per_speaker) > 1:
        rows = [["Speaker", "Accuracy", "95% interval"]]
        for speaker, (low, high) in result.per_speaker_interval.items():
            rows.append([speaker, f"{result.per_speaker[speaker]:.1%}", f"{low:.1%} to {high:.1%}"])
        print_table(rows)
        print_lines("")
    if len(result.words) <= _MAX_MATRIX_SIZE:
        rows = [["Read as, %", *result.words]]
        for word, rates in zip(result.words, result.confusion_rates.tolist(), strict=True):
            rows.append([word, *(f"{100 * rate:.0f}" if rate else "." for rate in rates)])
        print_table(rows)
    else:
        confusions = result.rank_confusions(_SHOWN_CONFUSION_COUNT)
        rows = [[word, prediction, f"{rate:.0%}"] for word, prediction, rate in confusions]
        print_table([["Word", "Read as", "Rate"], *rows], left=2)


def compare(
    study: StudyOptions,
    evaluation: EvaluationOptions,
    word_model: WordModelOptions,
    video: VideoOptions,
    distribution: DistributedOptions,
    train_per_word: Annotated[str | None, Option(metavar="N,N,...", help="Training clips a word.")] = None,
    output: TableDirectory = None,
    as_json: Json = False,
) -> None:
    """Compare methods on the same splits. --recipe and --classifier take lists; the first is the baseline."""
    from lipspline.experiments.comparison import compare

    groups = study, evaluation, word_model, video, distribution
    result = _run_study(compare, "compare", *groups, train_per_word=train_per_word, output=output)
    _print_tables(result, output, as_json)


def tables(
    study: StudyOptions,
    video: VideoOptions,
    distribution: DistributedOptions,
    paper: Annotated[
        str | None,
        Option(metavar="NAME", help="wang2008 or luettin1996. By default Wang's, or a features file's."),
    ] = None,
    hmm_sweep: Annotated[bool, Option("--hmm-sweep", help="Add Wang's 5-8 states by 1-4 mixtures.")] = False,
    output: TableDirectory = None,
    as_json: Json = False,
) -> None:
    """Measure a paper's tables on any corpus. An interrupted run resumes."""
    from lipspline.experiments.tables import make_tables

    options = {"paper": paper, "hmm_sweep": hmm_sweep or None, "output": output}
    _print_tables(_run_study(make_tables, "tables", study, video, distribution, **options), output, as_json)


def _print_tables(result: "Tables", directory: Path | None, as_json: bool) -> None:
    if as_json:
        print_json(result.to_json())
        return
    print_lines(*result.to_text().splitlines())
    if directory:
        print_lines(f"Saved {directory / result.name}.*")


def benchmark(
    videos: Annotated[
        list[Path] | None, Argument(metavar="[VIDEO]...", help="Time these instead of the built-in clips.")
    ] = None,
    detector: DetectorFile = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Time each stage on this machine. On a GPU, check every fast path too."""
    from lipspline.experiments.throughput import run_benchmark

    video = VideoOptions(detector=detector, device=device)
    with show_progress("Timing") as progress:
        result = run_benchmark(video.device, progress, videos or (), video.detector)
    if as_json:
        print_json(result)
    else:
        inputs = format_count(len(videos), "video") if videos else "rendered 110x90 crops, except where named"
        print_lines(f"{result['machine']}; {inputs}; median of {format_count(result['repeats'], 'run')}")
        _print_benchmark(result)
    remedy = "the kernel differs from its reference implementation; set LIPSPLINE_KERNELS=0"
    errors = [f"{kernel['name']}: {remedy}" for kernel in result["kernels"] if not kernel["agrees"]]
    failures = [path for path in result["fast_paths"] if path["failure"]]
    exit_on_errors(errors + ["{name}: plain torch ops ran instead: {failure}".format(**f) for f in failures])


def _print_benchmark(result: dict[str, Any]) -> None:
    stages = [["Stage", "Unit", "Rate", "Time", "Spread", "Peak memory"]]
    for name, unit, rate, seconds, spread, peak_bytes in map(dict.values, result["stages"]):
        memory = f"{peak_bytes / 2**20:,.0f} MiB" if peak_bytes else ""
        stages.append(
            [name, f"{unit}/s", f"{rate:,.0f}", f"{1e3 * seconds:,.1f} ms", f"{spread:.0%}", memory]
        )
    kernels = [["Stage", "Error against plain torch", "Speed-up"]]
    kernels += [[row["name"], f"{row['error']:.1e}", f"{row['speedup']:.1f}x"] for row in result["kernels"]]
    fast_paths = [["Kernel or graph", "Error at first use", "State"]]
    for row in result["fast_paths"]:
        fast_paths.append([row["name"], f"{row['error']:.1e}", "failed" if row["failure"] else "in use"])
    for rows in (stages, kernels, fast_paths):
        if len(rows) > 1:
            print_lines("")
            print_table(rows, left=2 if rows is stages else 1)
    print_skipped(result["omitted"])
