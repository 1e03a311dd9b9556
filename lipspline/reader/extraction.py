"""`extract_features`: track a corpus and save its features."""

from functools import partial
from pathlib import Path

import torch

from lipspline.conventions import Progress
from lipspline.data.exchange import as_landmarks, export_features
from lipspline.data.features import KIND, FeatureSet
from lipspline.data.storage.outputs import check_output
from lipspline.parallel.launch import is_main_process
from lipspline.pipeline.extractor import Extractor
from lipspline.pipeline.locate import FaceChoice, Framing
from lipspline.reader.data_source import Data, DataSource
from lipspline.recipes import get_recipe


def extract_features(
    data: Data,
    output: str | Path,
    *,
    recipe: str | None = None,
    landmarks: bool = False,
    sentences: bool = False,
    shape_model: str | Path | None = None,
    framing: Framing = "auto",
    detector: str | Path | None = None,
    face: FaceChoice = "speaker",
    device: torch.device | str | None = None,
    devices: int = 1,
    num_nodes: int = 1,
    skip_bad: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> FeatureSet:
    """The `extract` command. Finished clips are cached in OUTPUT.cache, from which a killed run resumes."""
    source = DataSource(data, cache=Path(output), sentences=sentences)
    check_output(output, KIND, [*source.input_paths, shape_model, detector], overwrite)
    settings = get_recipe(recipe or source.recipe or "default")
    make_extractor = partial(Extractor, settings.vision, shape_model, framing, detector, face=face)
    source.check_recipe(settings, make_extractor(device="cpu"), same_weights=shape_model is not None)
    features = source.load_features(make_extractor, skip_bad, device, devices, num_nodes, progress)
    with source.add_error_context():
        features = as_landmarks(features) if landmarks else features
    if devices * num_nodes == 1 or is_main_process():
        export_features(features, output, overwrite)
        source.remove_cache()
    return features
