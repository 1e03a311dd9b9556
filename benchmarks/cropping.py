"""`lipspline crop` beside auto_avsr's MediaPipe method, on the whole faces of `grid-sentences` and `news`.

    LIPSPLINE_DATA=... python benchmarks/cropping.py --mediapipe .venv-mediapipe/bin/python [--keep DIR]

Distances are in pixels of the peer's crop. Jitter is the mean size of the second difference, from frame to
frame, of where a crop's corners lie in the input. Both sides are timed from file to file, after a warm-up,
and keep the input's frame rate for the comparison of positions, as the peer cannot change it.
Where the centres differ, MediaPipe's face mesh, which neither side uses, says which is nearer the mouth.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
from corpora import get_corpus_directory
from peers.features import run_mediapipe
from reporting import machine, print_table

from lipspline import MouthCropper, crop_videos
from lipspline.data.storage.paths import VIDEO_SUFFIXES
from lipspline.parallel.forks import keep_freed_memory

PEER = Path(__file__).parent / "peers" / "mediapipe_crops.py"
CENTRE, CORNERS = np.array([47.5 + 47.5j]), np.array([0, 95, 95j, 95 + 95j])


def map_to_frame(maps: np.ndarray, points: np.ndarray) -> np.ndarray:
    """`points` `(P,)` of the crops in the frames `(T, P)`, as x + iy."""
    x, y = (maps @ np.stack([points.real, points.imag, np.ones(len(points))])).transpose(1, 0, 2)
    return x + 1j * y


def compute_scales(maps: np.ndarray) -> np.ndarray:
    return np.hypot(maps[:, 0, 0], maps[:, 1, 0])


def compute_jitter(maps: np.ndarray) -> float:
    return float(abs(np.diff(map_to_frame(maps, CORNERS), 2, axis=0)).mean() / compute_scales(maps).mean())


def compute_maps(paths: list[Path]) -> list[np.ndarray]:
    croppers: dict[float, MouthCropper] = {}
    maps = []
    for path in paths:
        with av.open(path) as video:
            rate = float(video.streams.video[0].average_rate)
        croppers[rate] = croppers.get(rate) or MouthCropper(fps=rate)
        maps.append(croppers[rate](path).maps.double().numpy())
    return maps


def compare_corpus(corpus: str, python: str, max_clip_count: int, directory: Path) -> list[list[str]]:
    paths = [path for path in sorted(get_corpus_directory(corpus).iterdir()) if path.suffix in VIDEO_SUFFIXES]
    paths = paths[:: -(-len(paths) // max_clip_count)]
    (directory / "peer").mkdir(parents=True)
    request = json.dumps({"paths": list(map(str, paths)), "directory": str(directory / "peer")})
    run = subprocess.run([python, PEER], input=request, text=True, capture_output=True)
    if run.returncode:
        sys.exit(f"MediaPipe failed under {python}:\n{run.stderr}")
    peer = json.loads(run.stdout)

    cropper = MouthCropper()
    crop_videos(paths[0], directory / "warm-up", cropper)
    start, cpu_start = time.perf_counter(), cpu_seconds()
    crop_videos(paths, directory / "ours", cropper)
    seconds, cpu = time.perf_counter() - start, cpu_seconds() - cpu_start

    pairs = [(a, np.array(b)) for a, b in zip(compute_maps(paths), peer["maps"], strict=True) if b]
    meshes = run_mediapipe(python, [path for path, b in zip(paths, peer["maps"], strict=True) if b])["points"]
    mouths = [np.array(points).mean(1) @ [1, 1j] for points in meshes]
    mouth_offsets = [
        [abs(map_to_frame(maps, CENTRE)[:, 0] - mouth) / compute_scales(pair[1]) for maps in pair]
        for pair, mouth in zip(pairs, mouths, strict=True)
    ]
    mean_offsets = np.nanmean(np.concatenate(mouth_offsets, 1), 1)
    frames = sum(len(peer_maps) for _, peer_maps in pairs)
    distances = [
        abs(map_to_frame(a, CENTRE) - map_to_frame(b, CENTRE))[:, 0] / compute_scales(b) for a, b in pairs
    ]
    scales = np.array([abs(compute_scales(b).mean() / compute_scales(a).mean() - 1) for a, b in pairs])
    jitters = np.array([[compute_jitter(a), compute_jitter(b)] for a, b in pairs])
    centre, median = np.concatenate(distances).mean(), np.median(np.concatenate(distances))
    speed, cpu_speed = peer["seconds"] / seconds, peer["cpu_seconds"] / cpu
    rows = [
        ("Clips cropped", f"{len(paths)}; the peer {len(pairs)}", "", True),
        ("Centres apart, mean (median)", f"{centre:.2f} ({median:.2f}) px", "3 px", centre <= 3),
        ("From the centre of the mesh's lips", "{:.2f} px; the peer {:.2f}".format(*mean_offsets), "", True),
        (
            "Scales apart, mean (worst clip)",
            f"{scales.mean():.1%} ({scales.max():.1%})",
            "10%, on average",
            scales.mean() <= 0.1,
        ),
        (
            "Jitter",
            "{:.2f} px; the peer {:.2f}".format(*jitters.mean(0)),
            "no more",
            np.less_equal(*jitters.mean(0)),
        ),
        ("Clips with more jitter than the peer", f"{int((jitters[:, 0] > jitters[:, 1]).sum())}", "", True),
        ("Frames/s", f"{frames / seconds:,.0f}, {speed:.1f}× the peer", "3×", speed >= 3),
        ("Frames a CPU second", f"{frames / cpu:,.0f}, {cpu_speed:.1f}× the peer", "3×", cpu_speed >= 3),
    ]
    return [
        [corpus, name, value, target if met else f"{target}: missed"] for name, value, target, met in rows
    ]


def cpu_seconds() -> float:
    """Of this process and of its finished workers."""
    return sum(os.times()[:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mediapipe", metavar="PYTHON", help="with mediapipe 0.10.21 and av")
    parser.add_argument("--clips", type=int, default=1000, help="at most so many of each corpus")
    parser.add_argument(
        "--keep", metavar="DIR", type=Path, help="a new directory to leave both sides' crops in"
    )
    parser.add_argument("--quick", action="store_true", help="only crop one clip, with no peer")
    options = parser.parse_args()
    if options.quick:
        (maps,) = compute_maps(sorted(get_corpus_directory("news").glob("*.mp4"))[:1])
        print(f"Jitter of one clip: {compute_jitter(maps):.2f} px")
        return
    if not options.mediapipe:
        parser.error("--mediapipe is required")
    keep_freed_memory()  # as the command line does
    with TemporaryDirectory() as scratch:
        rows = [
            row
            for corpus in ("grid-sentences", "news")
            for row in compare_corpus(
                corpus, options.mediapipe, options.clips, (options.keep or Path(scratch)) / corpus
            )
        ]
    print_table(machine(), ("Corpus", "Measure", "Result", "Target"), rows)


if __name__ == "__main__":
    main()
