"""Lipreading from a few examples a word, as differentiable PyTorch tensor ops."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.4.0"

if TYPE_CHECKING:
    from lipspline.data.features import FeatureSet as FeatureSet
    from lipspline.encoder import LipEncoder as LipEncoder
    from lipspline.errors import InputError as InputError
    from lipspline.experiments.comparison import compare as compare
    from lipspline.experiments.evaluation import evaluate as evaluate
    from lipspline.exporting import export_onnx as export_onnx
    from lipspline.frontend import VisualFrontend as VisualFrontend
    from lipspline.pipeline.cropping.cropper import MouthCropper as MouthCropper
    from lipspline.pipeline.cropping.run import crop_videos as crop_videos
    from lipspline.pipeline.extractor import Extractor as Extractor
    from lipspline.pipeline.shape_fitting import fit_shape as fit_shape
    from lipspline.pipeline.tracking import track_clips as track_clips
    from lipspline.reader.extraction import extract_features as extract_features
    from lipspline.reader.lip_reader import LipReader as LipReader
    from lipspline.training.fine_tuning import FineTuningModule as FineTuningModule
    from lipspline.training.pretraining import pretrain_encoder as pretrain_encoder
    from lipspline.vision.fcms import FCMS as FCMS
    from lipspline.vision.features import LipFeatures as LipFeatures
    from lipspline.vision.region_fit import ActiveShapeModel as ActiveShapeModel
    from lipspline.vision.tracker import LipTracker as LipTracker
    from lipspline.words.basis import bspline_basis as bspline_basis
    from lipspline.words.default.warped import WarpedSplineClassifier as WarpedSplineClassifier
    from lipspline.words.layers import SplinePooling as SplinePooling
    from lipspline.words.layers import SplineResampling as SplineResampling
    from lipspline.words.papers.hmm import HMMClassifier as HMMClassifier
    from lipspline.words.papers.multi_spline import MultiSplineClassifier as MultiSplineClassifier
    from lipspline.words.papers.rda import RDAClassifier as RDAClassifier
    from lipspline.words.papers.spline import SplineClassifier as SplineClassifier

# Each name is imported when first used, so that no caller waits for a library that it does not need.
_MODULE_BY_NAME = {
    "ActiveShapeModel": "vision.region_fit",
    "Extractor": "pipeline.extractor",
    "FCMS": "vision.fcms",
    "FeatureSet": "data.features",
    "FineTuningModule": "training.fine_tuning",
    "HMMClassifier": "words.papers.hmm",
    "InputError": "errors",
    "LipEncoder": "encoder",
    "LipFeatures": "vision.features",
    "LipReader": "reader.lip_reader",
    "LipTracker": "vision.tracker",
    "MouthCropper": "pipeline.cropping.cropper",
    "MultiSplineClassifier": "words.papers.multi_spline",
    "RDAClassifier": "words.papers.rda",
    "SplineClassifier": "words.papers.spline",
    "SplinePooling": "words.layers",
    "SplineResampling": "words.layers",
    "VisualFrontend": "frontend",
    "WarpedSplineClassifier": "words.default.warped",
    "bspline_basis": "words.basis",
    "compare": "experiments.comparison",
    "crop_videos": "pipeline.cropping.run",
    "evaluate": "experiments.evaluation",
    "export_onnx": "exporting",
    "extract_features": "reader.extraction",
    "fit_shape": "pipeline.shape_fitting",
    "pretrain_encoder": "training.pretraining",
    "track_clips": "pipeline.tracking",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'lipspline' has no attribute {name!r}")
    return getattr(import_module(f"lipspline.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
