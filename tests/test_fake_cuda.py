"""The CUDA branches, on a machine with no GPU. tests/fake_cuda.py needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or torch.version.cuda is None, reason="needs a CUDA build of torch, and no GPU"
)

SETUP = """
import pytest, torch
from unittest.mock import patch
from fake_cuda import use_fake_cuda
from lipspline import Extractor, FeatureSet, LipFeatures, LipReader, SplineClassifier, evaluate
from lipspline.data.render import render_corpus
from lipspline.kernels.checked import check_results

video = render_corpus(speakers=1, words=2, takes=1).video
"""


def run_python(*arguments, **environment):
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT)]),
        **environment,
    }
    process = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_the_tests_of_every_device_pass_on_it():
    files = "experiments/test_evaluation.py", "words/test_classifiers.py", "kernels/test_graphs.py"
    selection = "-k", "cuda or graph or capture", *(f"tests/{file}" for file in files)
    report = run_python("-m", "fake_cuda", "pytest", "-p", "no:cacheprovider", "-v", *selection)
    assert report.count("PASSED") >= 12


def test_the_kernels_read_a_clip_as_the_cpu_does():
    script = """
clips, labels = video[:, 12:15], torch.arange(2)
def read(device):
    features = LipFeatures("wang2008").to(device)(clips.to(device)).features
    return SplineClassifier(rounds=2).fit(features, labels.to(device))(features).softmax(1).cpu()
torch.set_grad_enabled(False)
with patch.dict("os.environ", LIPSPLINE_KERNELS="0"):
    expected = read("cpu")
with use_fake_cuda() as counter:
    actual = read("cuda")
assert {"network_layer", "fcms", "spline_em"} <= check_results.keys() and "layer_kernel" in counter.kernels
assert not any(result.failure for result in check_results.values()), check_results
torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
"""
    run_python("-c", SETUP + script, TRITON_INTERPRET="1")


def test_graphs_measure_what_the_cpu_does_and_more_work_takes_no_more_calls():
    script = """
def measure(extractor):
    clips = [extractor.measure([video[n % 2, n : n + 9]])[0] for n in range(3)]
    stream = extractor.live()
    pieces = [*map(stream.push, video[0].split(6)), stream.finish()]
    return [result.contours for result in (*clips, *pieces)]

def count_launches(function, warm_ups):
    for _ in range(warm_ups + 1):
        counter.clear()
        function()
    return counter.launches.total()

def make_evaluation(speakers, splits):
    words, names = zip(*[(word, str(speaker)) for speaker in range(speakers) for word in "aabb"])
    features = FeatureSet.from_sequences(list(torch.randn(len(words), 9, 2)), words, names)
    return lambda: evaluate(features, "wang2008", splits=splits)

expected = measure(Extractor(device="cpu"))
with use_fake_cuda() as counter:
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    reader = LipReader()
    torch.testing.assert_close(measure(reader.extractor), expected, atol=0.1, rtol=0)
    reader.fit(list(video), ["a", "b"])
    assert count_launches(lambda: reader.predict(video[0]), 2) <= 30
    assert 0 < count_launches(make_evaluation(1, 2), 1) == count_launches(make_evaluation(8, 50), 0)
assert {"measuring the lips", "naming words"} <= check_results.keys()
assert not any(result.failure for result in check_results.values()), check_results
"""
    run_python("-c", SETUP + script)
