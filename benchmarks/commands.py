"""Every command, and the same work in Python, cold and warm: 480p to 4K, a frame to an hour, 2 to 500 words.

    LIPSPLINE_DATA=... python benchmarks/commands.py [TEXT...] [--full | --quick]

With TEXT, only the jobs whose names hold it are run. A command's time is that of its whole process, and its
memory the most that this or any worker had resident. `cold_and_warm.py` says what cold and warm mean.
A job on one video has beside it the time to decode that video, converting no pixels.
"""

import argparse
import json
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import repeat
from typing import NamedTuple

from full_size import decode_alone
from reporting import machine, print_table
from workloads import FORMS, INPUTS

from lipspline.experiments.timing import RESIDENT_UNIT

COLD_AND_WARM = str(Path(__file__).with_name("cold_and_warm.py"))
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, sep="\\n")
"""


class Job(NamedTuple):
    """`{name}` stands for one of the `INPUTS`. Each process starts in an empty directory."""

    name: str
    command: str
    setup: str = ""
    statement: str = ""  # empty if the command has no counterpart in Python
    video: str = ""  # the input that is decoded beside it
    is_slow: bool = False  # whether it takes minutes


def make_load_code(model: str) -> str:
    return f"reader = lipspline.LipReader.load({{{model}}})"


def make_predict_job(name: str, model: str, clip: str) -> Job:
    return Job(
        f"predict: {name}",
        f"predict {{{model}}} {{{clip}}}",
        make_load_code(model),
        f"reader.predict({{{clip}}})",
    )


def make_transcribe_job(name: str, video: str, model: str = "model", is_slow: bool = False) -> Job:
    command, statement = f"transcribe {{{model}}} {{{video}}}", f"reader.transcribe({{{video}}})"
    return Job(f"transcribe: {name}", command, make_load_code(model), statement, video, is_slow)


def make_crop_job(name: str, video: str) -> Job:
    setup = "cropper = lipspline.MouthCropper(); import tempfile"
    statement = f"lipspline.crop_videos({{{video}}}, tempfile.mkdtemp(dir='.'), cropper)"
    return Job(
        f"crop: {name}", f"crop {{{video}}} -o crops", setup, statement, video if video != "faces" else ""
    )


def make_track_job(name: str, video: str) -> Job:
    setup, statement = "extractor = lipspline.Extractor()", f"extractor.measure([{{{video}}}])"
    return Job(f"track: {name}", f"track {{{video}}}", setup, statement, video)


def make_train_job(name: str, data: str) -> Job:
    statement = f"lipspline.LipReader().fit({{{data}}}).save('model')"
    return Job(f"train: {name}", f"train {{{data}}} -o model", "", statement)


def make_update_job(verb: str, name: str, model: str, argument: str) -> Job:
    python_argument = argument if argument.startswith("{") else repr(argument)
    statement = f"{make_load_code(model)}; reader.{verb}({python_argument}).save('model')"
    return Job(f"{verb}: {name}", f"{verb} {{{model}}} {argument} -o model", "", statement)


def make_evaluate_job(name: str, features: str, splits: int) -> Job:
    setup = f"features = lipspline.FeatureSet.load({{{features}}})"
    statement = f"lipspline.evaluate(features, splits={splits}).refusals"
    return Job(f"evaluate: {name}", f"evaluate {{{features}}} --splits {splits}", setup, statement)


VIDEOS = {
    "480p": "10 s of 480p",
    "1080p": "10 s of 1080p",
    "portrait": "10 s of portrait HEVC",
    "hdr": "10 s of HDR HEVC",
    "4k": "10 s of 4K HEVC",
}
JOBS = (
    Job("--help", "--help"),
    make_predict_job("a crop", "model_names", "crop"),
    make_predict_job("a face", "model", "face"),
    make_predict_job("a crop, 2 words", "model_2", "crop"),
    make_predict_job("a crop, 500 words", "model_500", "crop"),
    make_predict_job("1,500 clips' features, 500 words", "model_500", "features_500"),
    *(make_transcribe_job(VIDEOS[form], form) for form in FORMS),
    make_transcribe_job("a minute of 480p", "minute"),
    make_transcribe_job("an hour of 480p", "hour", is_slow=True),
    make_transcribe_job("a minute of crops, 2 words", "recording", "model_2"),
    make_transcribe_job("a minute of crops, 500 words", "recording", "model_500"),
    Job("transcribe: 10 s of 1080p, with an overlay", "transcribe {model} {1080p} --overlay overlay.mp4"),
    make_track_job("one frame of 1080p", "frame"),
    make_track_job("a minute of 480p", "minute"),
    Job("track: a minute of 480p, as JSON", "track {minute} --json"),
    *(make_crop_job(VIDEOS[form], form) for form in ("480p", "1080p", "portrait", "4k")),
    make_crop_job("200 files of faces", "faces"),
    make_train_job("2 words × 3 files", "words_2"),
    make_train_job("340 files", "names"),
    make_train_job("30 cuts from a minute of 1080p", "cuts"),
    make_train_job("500 words × 3, from features", "features_500"),
    make_update_job("add", "6 clips to 340", "model_names", "{words_2}"),
    make_update_job("remove", "a word of 500", "model_500", "two"),
    make_update_job("adapt", "6 clips, 500 words", "model_500", "{words_2}"),
    Job(
        "extract: 200 files of faces",
        "extract {faces} -o features",
        "extractor = lipspline.Extractor()",
        "extractor.extract({faces}).save('features')",
    ),
    Job("extract: 340 clips' features as CSV", "extract {features} -o features.csv"),
    make_evaluate_job("2 words × 3, from features", "features_2", 100),
    make_evaluate_job("340 clips, from features", "features", 100),
    make_evaluate_job("500 words × 3, from features, 5 splits", "features_500", 5),
    Job("evaluate: 340 files, with a report", "evaluate {names} --report report.html"),
    Job(
        "tables: 340 clips, from features, 10 splits",
        "tables {features} --splits 10",
        "from lipspline.experiments.tables import make_tables\n"
        "features = lipspline.FeatureSet.load({features})",
        "make_tables(features, splits=10)",
    ),
    Job("fit-shape: 200 photos", "fit-shape {photos} -o shape"),
    Job("plot-modes", "plot-modes -o modes.png"),
    Job("info", "info {model_names}"),
    Job("demo", "demo"),
    Job("export", "export {model} -o model.onnx"),
    Job("benchmark", "benchmark", is_slow=True),
)


class Paths(dict[str, str]):
    """For `format_map`: each input's path, quoted for a shell or for Python."""

    def __missing__(self, name: str) -> str:
        return json.dumps(str(INPUTS[name]()))


class ProcessResult(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def run(*arguments: str) -> ProcessResult:
    """A Python process. A small one starts it, since a child's peak memory begins at its parent's."""
    with TemporaryDirectory() as directory:
        command = [sys.executable, "-c", LAUNCHER, sys.executable, *arguments]
        output = subprocess.run(command, stdout=subprocess.PIPE, cwd=directory, text=True, check=True).stdout
    *lines, seconds, peak = output.splitlines()
    return ProcessResult(float(seconds), RESIDENT_UNIT * int(peak), "\n".join(lines))


def duration(seconds: float) -> str:
    if seconds >= 0.1:
        return f"{seconds:.{1 if seconds >= 1 else 2}f} s"
    return f"{1000 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"


def measure_process(*arguments: str) -> list[str]:
    seconds, peak, _ = run(*arguments)
    return [duration(seconds), f"{peak / 1e9:.2f} GB"]


def time_job(job: Job) -> list[str]:
    print(job.name, file=sys.stderr)
    command, setup, statement = (code.format_map(Paths()) for code in (job.command, job.setup, job.statement))
    row = [job.name, *measure_process("-m", "lipspline", *shlex.split(command)), "", "", ""]
    if statement and not job.is_slow:
        python = json.loads(run(COLD_AND_WARM, setup, statement).output)
        row[3:5] = duration(python["cold"]), duration(python["warm"])
    if job.video:
        row[5] = duration(
            min(repeat(partial(decode_alone, INPUTS[job.video]()), number=1, repeat=1 if job.is_slow else 2))
        )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="parts of the names of the jobs to run")
    parser.add_argument("--full", action="store_true", help="run the jobs that take minutes too")
    parser.add_argument("--quick", action="store_true", help="run one small job, as a smoke test")
    options = parser.parse_args()
    jobs = [job for job in JOBS if any(text in job.name for text in options.texts or [""])]
    jobs = JOBS[:1] if options.quick else jobs
    rows = [["`import torch` alone", *measure_process("-c", "import torch"), "", "", ""]]
    try:
        for job in jobs:
            if options.full or not job.is_slow:
                rows.append(time_job(job))
    finally:  # a job that fails does not lose the finished ones
        header = "Job", "Command", "Its memory", "Python, cold", "Python, warm", "Decoding alone"
        print_table(machine(), header, rows)


if __name__ == "__main__":
    main()
