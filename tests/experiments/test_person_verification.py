import runpy
from pathlib import Path

import pytest
import torch
from scipy import stats

from lipspline import Extractor

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "person_verification.py"))


def test_equal_error_rate_of_two_gaussians():
    is_genuine = torch.rand(40_000) < 0.2
    error_rate = EXAMPLE["compute_equal_error_rate"](torch.randn(40_000) + 2 * is_genuine, is_genuine)
    assert error_rate == pytest.approx(stats.norm.cdf(-1), abs=0.01)


def test_rendered_speakers_are_verified_better_than_by_chance(rendered_corpus):
    error_rates = EXAMPLE["measure_error_rates"](Extractor().extract(rendered_corpus))
    assert list(error_rates) == ["Lip features", "One still frame"] and max(error_rates.values()) < 0.4
