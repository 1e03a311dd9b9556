"""Speed where users wait: tracking, video files, splits, one clip, a whole process, and ten times the size.

    LIPSPLINE_DATA=... python benchmarks/pipeline.py [ROWS...] [--mediapipe .venv-mediapipe/bin/python]

Each group of rows runs in a fresh process. Peak memory is the CUDA allocator's or, on a CPU, the most that
this process has had resident so far, torch included. MediaPipe cannot track a mouth crop, so it is timed on
whole 360×288 faces, in one process with its own threads. The word model is scaled up on synthetic features.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit

import torch
from corpora import FRAMES, Listing, list_corpus_clips, load_corpus_features, make_synthetic_features
from full_size import FORMS, decode_alone, recording
from peers.features import load_peer_features, run_mediapipe
from reporting import DEVICE, ON_GPU, Rows, measure_definition, print_timings, rate_row, timing_row
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import lipspline
from lipspline import Extractor, LipFeatures, LipReader
from lipspline.data.render import render_corpus, write_corpus
from lipspline.data.storage.paths import encode_names
from lipspline.data.video import read_clip, write_video
from lipspline.experiments.splits import make_splits
from lipspline.experiments.timing import Timing, get_peak_resident_bytes, time_function
from lipspline.pipeline.inference import BATCH_FRAMES
from lipspline.recipes import get_recipe
from lipspline.words.normalising import normalise_word

RECIPES = ("default", "wang2008")
DECODERS = ("OpenCV", "PyAV")  # in front of MediaPipe: the usual one, and one with more threads
FULL_SIZE_TARGETS = {"decoding alone": 0.9, "OpenCV + MediaPipe": 2}
CAMERA_FPS = 30
PAPER_CLIPS = 8 * 10 * 20
MAX_LINEAR_RATIO = 12  # times the time for ten times the work that still counts as linear, given the noise

Options = argparse.Namespace


def time_work(work: Callable[[], object], repeats: int = 5) -> Timing:
    """`time_function`, with a peak memory on the CPU too."""
    timing = time_function(work, DEVICE, repeats)
    return timing._replace(peak_bytes=timing.peak_bytes or get_peak_resident_bytes())


def format_target(on_gpu: tuple[str, bool] | None, on_cpu: tuple[str, bool] | None) -> str:
    """This machine's target and whether it is met; each argument is such a pair."""
    if (selected := on_gpu if ON_GPU else on_cpu) is None:
        return ""
    return f"{'H100' if ON_GPU else '2 cores'}: {selected[0]}, {'met' if selected[1] else 'MISSED'}"


def make_time_row(work: str, timing: Timing, result: str = "", target_text: str = "") -> list[str]:
    median = f"{timing.median:.2f} s" if timing.median > 0.1 else f"{1000 * timing.median:.1f} ms"
    return timing_row(work, median, timing, result, target_text)


def list_clip_paths(corpus: str) -> list[Path]:
    return [entry.path for entry in list_corpus_clips(corpus).entries]


def time_mediapipe(
    python: str, paths: list[Path], predecode: bool, repeats: int = 3, decoder: str = "PyAV"
) -> tuple[int, Timing]:
    """The frames of `paths`, and the time for them."""
    answer = run_mediapipe(python, paths, predecode, repeats, decoder)
    seconds, median = answer["seconds"], statistics.median(answer["seconds"])
    timing = Timing(
        median, (max(seconds) - min(seconds)) / median, None, statistics.mean(answer["cpu_seconds"])
    )
    return sum(map(len, answer["points"])), timing


def format_speedup(timing: Timing, peer: Timing) -> str:
    """On a machine that is shared, only the second figure says much."""
    return f"{peer.median / timing.median:.2f}× ({peer.cpu_seconds / timing.cpu_seconds:.2f}× by CPU time)"


def time_crops(options: Options) -> Rows:
    peer_rate = None
    if options.mediapipe:
        frames, peer = time_mediapipe(options.mediapipe, list_clip_paths("grid-faces")[:40], predecode=True)
        peer_rate = frames / peer.median
        yield rate_row("MediaPipe's tracking (CPU)", frames, peer)
    video = render_corpus(speakers=8, words=1, takes=1, device=DEVICE).video
    video = torch.cat([video] * (64 if ON_GPU else 2))
    frames = len(video) * FRAMES
    batches = video.split(256 if ON_GPU else BATCH_FRAMES["cpu"] // FRAMES)

    def run(module: Callable[[Tensor], object]) -> None:
        for batch in batches:
            module(batch)

    for recipe in RECIPES:
        module = LipFeatures(recipe).to(DEVICE)
        timings = {"as shipped": time_work(partial(run, module), repeats=9)}
        if ON_GPU:
            timings["without kernels"] = measure_definition(partial(run, module))
        if options.compile:
            timings["compiled"] = time_work(partial(run, torch.compile(module, fullgraph=True)), repeats=9)
        for path, timing in timings.items():
            rate = frames / timing.median
            result = f"{rate / peer_rate:.1f}× MediaPipe" if peer_rate else ""
            on_cpu = ("5×", rate >= 5 * peer_rate) if peer_rate else None
            target_text = format_target(("500,000", rate >= 500_000), on_cpu) if path == "as shipped" else ""
            yield rate_row(f"110×90 crops to features, {recipe}, {path}", frames, timing, result, target_text)


def count_frames(path: Path) -> int:
    return len(read_clip(path).times)


def time_files(options: Options) -> Rows:
    cores = os.cpu_count() if sys.platform != "linux" else len(os.sched_getaffinity(0))
    for kind, corpus in (("160×80 crops", "names"), ("360×288 faces", "grid-faces")):
        paths = list_clip_paths(corpus) * 10 if ON_GPU else list_clip_paths(corpus)[:100]
        with get_context("fork").Pool(cores, torch.set_num_threads, [1]) as pool:
            frames = sum(pool.map(count_frames, paths))
            decoding = time_function(partial(pool.map, count_frames, paths), repeats=3)
        yield rate_row(f"{kind}, decoding alone on {cores} cores", frames, decoding)
        timing = time_work(partial(Extractor().measure, paths), repeats=3)
        fraction, on_cpu = decoding.median / timing.median, None
        result = f"{fraction:.0%} of decoding alone"
        if corpus == "grid-faces" and options.mediapipe:
            for decoder in DECODERS:
                peer_frames, peer = time_mediapipe(options.mediapipe, paths[:100], False, 2, decoder)
                scale = frames / peer_frames
                scaled = peer._replace(median=scale * peer.median, cpu_seconds=scale * peer.cpu_seconds)
                yield rate_row(
                    f"{kind}, {decoder} + MediaPipe",
                    peer_frames,
                    peer,
                    f"ours {format_speedup(timing, scaled)}",
                )
                on_cpu = on_cpu or (f"4× {decoder} + MediaPipe", scaled.cpu_seconds >= 4 * timing.cpu_seconds)
        target_text = format_target(("80%", fraction >= 0.8), on_cpu)
        yield rate_row(f"{kind}, files to features", frames, timing, result, target_text)


def time_full_size(options: Options) -> Rows:
    extractor = Extractor()
    for name, form in FORMS.items():
        path = recording(form)
        timing = time_work(partial(extractor.measure, [path]), repeats=2)
        peers = {"decoding alone": time_function(partial(decode_alone, path), repeats=2)}
        for decoder in DECODERS if options.mediapipe and not form.hdr else ():
            peers[f"{decoder} + MediaPipe"] = time_mediapipe(options.mediapipe, [path], False, 1, decoder)[1]
        for peer, peer_timing in peers.items():
            min_speedup = FULL_SIZE_TARGETS.get(peer) if min(form.width, form.height) >= 1080 else None
            target_text = format_target(
                None, min_speedup and (f"{min_speedup}×", peer_timing.median >= min_speedup * timing.median)
            )
            yield rate_row(
                f"{name}, {peer}",
                form.frames,
                peer_timing,
                f"ours {format_speedup(timing, peer_timing)}",
                target_text,
            )
        yield rate_row(f"{name}, file to features", form.frames, timing)


def time_live(options: Options) -> Rows:
    """Frames one at a time, as a camera gives them."""
    frames = read_clip(recording(FORMS["720p"]), end=5).frames.permute(0, 2, 3, 1).contiguous().numpy()
    stream = Extractor().time_live(CAMERA_FPS)
    timing = time_work(lambda: [stream.push(frame) for frame in frames], repeats=3)
    result = f"{timing.cpu_seconds * CAMERA_FPS / len(frames):.0%} of a core at {CAMERA_FPS} frames/s"
    yield rate_row("720p, a frame at a time to features", len(frames), timing, result)


def time_long_recording(options: Options) -> Rows:
    """`Extractor.pieces`, whose memory should not grow with the length."""
    frames, extractor = render_corpus(speakers=1, words=2, takes=1).video.flatten(0, 1), Extractor()
    with TemporaryDirectory() as directory:

        def prepare(seconds: int) -> Callable[[], object]:
            write_video(path := Path(directory, f"{seconds}.mp4"), [frames] * (25 * seconds // len(frames)))
            return lambda: deque(extractor.pieces([path]), 0)

        yield from time_tenfold("One recording of {:,} s to features", 360 if options.full else 60, prepare)


def time_splits(options: Options) -> Rows:
    """grid-digits with 10 clips a word. MiniRocket reads 45 DCT coefficients."""
    from peers.models import minirocket  # aeon takes seconds to import

    timings = {}
    for recipe in RECIPES:
        features = load_corpus_features("grid-digits", recipe)
        timings[recipe] = time_work(
            partial(lipspline.evaluate, features, recipe, train_per_word=10), repeats=3
        )
    clips, labels = load_peer_features("grid-digits", "DCT"), features.labels
    (block,) = make_splits(features, train_per_word=10, splits=10).blocks

    def run_ten_splits() -> None:
        for train, test in zip(block.train, block.test, strict=True):
            known, unknown = ([clips[clip] for clip in block.clips[mask]] for mask in (train, test))
            minirocket(known, labels[block.clips[train]].numpy(), unknown, torch.get_num_threads())

    peer = time_function(run_ten_splits, repeats=3)
    peer = peer._replace(median=10 * peer.median)
    yield make_time_row("100 splits of 500 clips, MiniRocket (CPU)", peer, "projected from 10 splits")
    for recipe, timing in timings.items():
        ratio = peer.median / timing.median
        target_text = format_target(("0.5 s", timing.median <= 0.5), ("5×", ratio >= 5))
        yield make_time_row(
            f"100 splits of 500 clips, {recipe}", timing, f"{ratio:.1f}× MiniRocket", target_text
        )


def train_reader(directory: str, word_count: int = 10) -> tuple[LipReader, Path]:
    """A reader of rendered words, and one of its clips."""
    paths = write_corpus(directory, speakers=1, words=word_count, takes=2)
    return LipReader().fit(directory), next(iter(paths))


def time_clip(options: Options) -> Rows:
    with TemporaryDirectory() as directory:
        reader, path = train_reader(directory, 2 if options.quick else 10)
        for kind, source in (("frames", read_clip(path).frames), ("a file", path)):
            timing = time_work(partial(reader.predict, source), repeats=2 if options.quick else 25)
            target_text = format_target(("2 ms", timing.median <= 0.002), ("30 ms", timing.median <= 0.03))
            yield make_time_row(f"One 30-frame clip from {kind}, model loaded", timing, "", target_text)


def time_process(options: Options) -> Rows:
    def time_python(*arguments: object) -> Timing:
        return time_function(
            partial(subprocess.run, [sys.executable, *arguments], capture_output=True, check=True), repeats=3
        )

    base = time_python("-c", "import torch")
    yield make_time_row("`import torch`, whole process", base)
    with TemporaryDirectory() as directory:
        reader, crop = train_reader(directory)
        reader.save(model := Path(directory, "model.safetensors"))
        for kind, path in (("a crop", crop), ("a face", list_clip_paths("grid-faces")[0])):
            timing = time_python("-m", "lipspline", "predict", model, path)
            extra = timing.median - base.median
            target_text = format_target(("+ 2 s", extra <= 2), ("+ 1.5 s", extra <= 1.5))
            yield make_time_row(
                f"`lipspline predict` of {kind}", timing, f"{extra:+.2f} s on `import torch`", target_text
            )


def time_tenfold(work: str, size: int, prepare: Callable[[int], Callable[[], object]]) -> Rows:
    """Rows for `prepare(size)()` and ten times that size, which replaces the braces in `work`."""
    small = time_work(prepare(size), repeats=2)
    yield make_time_row(work.format(size), small)
    run = prepare(10 * size)
    # On a CPU this one is too long to repeat, and the small one has warmed everything up.
    large = (
        time_work(run, repeats=2) if ON_GPU else Timing(timeit(run, number=1), 0, get_peak_resident_bytes())
    )
    time, memory = large.median / small.median, large.peak_bytes / small.peak_bytes
    target_text = f"linear, {'met' if time <= MAX_LINEAR_RATIO else 'MISSED'}"
    yield make_time_row(
        work.format(10 * size), large, f"{time:.1f}× the time, {memory:.1f}× the memory", target_text
    )


def time_more_files(options: Options) -> Rows:
    with TemporaryDirectory() as directory:
        paths, extractor = list(write_corpus(directory, speakers=2, words=10, takes=1)), Extractor()
        yield from time_tenfold(
            "{:,} clips, files to features",
            PAPER_CLIPS if ON_GPU or options.full else PAPER_CLIPS // 25,
            lambda count: partial(extractor.measure, list(islice(cycle(paths), count))),
        )


def train_and_read(speakers: int, words: int, takes: int) -> Callable[[], object]:
    """Training with calibration, then reading 100 clips."""
    features = make_synthetic_features(speakers, words, takes, LipFeatures().feature_names)
    return lambda: LipReader().fit(features).predict(features.select(range(100)))


def time_more_clips(options: Options) -> Rows:
    work = "{:,} synthetic clips of 8 speakers, train and read 100"
    return time_tenfold(work, PAPER_CLIPS, lambda clips: train_and_read(8, 10, clips // 80))


def time_more_words(options: Options) -> Rows:
    work = "{} synthetic words of 5 clips, train and read 100"
    return time_tenfold(work, 50, lambda words: train_and_read(1, words, 5))


def check_precision(options: Options) -> Rows:
    """From the pixels of 100 grid-digits clips to words, on 20 splits with 5 clips a word."""
    clips = Listing(*(mask[::5] for mask in list_corpus_clips("grid-digits")))
    frames = [read_clip(entry.path).frames for entry in clips.entries]
    video, lengths = pad_sequence(frames, batch_first=True), torch.tensor(list(map(len, frames)))
    labels = torch.tensor(encode_names([entry.word for entry in clips.entries])[1])
    train = make_splits(clips, train_per_word=5, splits=20).blocks[0].train

    def compute_test_scores(recipe: str, video: Tensor, dtype: torch.dtype) -> Tensor:
        device = video.device
        module = LipFeatures(recipe).to(device, dtype)
        batches = [
            module(*batch) for batch in zip(video.split(10), lengths.to(device).split(10), strict=True)
        ]
        features, _, _, confidence = map(torch.cat, zip(*batches, strict=True))
        weights, features = confidence, normalise_word(features, confidence, module.feature_names)
        model = (
            get_recipe(recipe)
            .build()
            .fit(features, labels.to(device), weights=weights, train=train.to(device))
        )
        return model(features, weights=weights).cpu()[~train]

    for recipe in RECIPES:
        exact = compute_test_scores(recipe, video.double() / 255, torch.float64)
        selected = compute_test_scores(recipe, video.to(DEVICE), torch.float32).argmax(1)
        gaps = exact.amax(1) - exact.gather(1, selected[:, None])[:, 0]
        result = f"{int((gaps > 0).sum())} of {len(gaps):,} words differ"
        if gaps.any():
            result += f", by at most {gaps.max():.2g} in log score"
        yield [f"float32 against float64, {recipe}", "", "", "", result, "none but near ties"]


GROUPS = {
    group.__name__.partition("_")[2].replace("_", "-"): group
    for group in (
        time_crops,
        time_files,
        time_full_size,
        time_live,
        time_long_recording,
        time_splits,
        time_clip,
        time_process,
        time_more_files,
        time_more_clips,
        time_more_words,
        check_precision,
    )
}


@torch.no_grad()
def run_group(name: str, options: Options) -> list[list[str]]:
    print(f"timing {name}", file=sys.stderr)
    torch.manual_seed(0)
    return list(GROUPS[name](options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", help=f"some of {', '.join(GROUPS)}; all by default")
    parser.add_argument("--mediapipe", metavar="PYTHON", help="an interpreter with mediapipe 0.10.21 and av")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too (minutes)")
    parser.add_argument(
        "--quick", action="store_true", help="only the rows of one clip, to check that it runs"
    )
    parser.add_argument("--full", action="store_true", help="on a CPU too, track 16,000 clips (minutes)")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(GROUPS):
        parser.error(f"no rows named {', '.join(unknown)}")
    if options.quick:
        print_timings(run_group("clip", options))
        return
    rows = []
    try:
        for name in options.rows or GROUPS:
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                rows += fresh.submit(run_group, name, options).result()
    finally:  # a group that fails does not lose the finished ones
        print_timings(rows)


if __name__ == "__main__":
    main()
