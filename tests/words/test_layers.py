import numpy as np
import pytest
import torch
from scipy.interpolate import CubicHermiteSpline, make_lsq_spline
from torch.testing import assert_close

from lipspline.errors import InputError
from lipspline.words.layers import SplinePooling, SplineResampling

each_layer = pytest.mark.parametrize(
    "layer", [SplinePooling(), SplinePooling(3, 2, endpoints=True), SplineResampling(25, 60)]
)


def get_values(output):
    return output[0] if isinstance(output, tuple) else output


def test_pooling_matches_scipy():
    features = torch.randn(1, 20, 3).double()
    expected = make_lsq_spline(np.linspace(0, 1, 20), features[0].numpy(), np.r_[[0] * 4, 0.5, [1] * 4], 3)
    np.testing.assert_allclose(SplinePooling(smoothing=1e-12)(features)[0], expected.c, atol=1e-9)


def test_pooling_gives_constant_curve_for_single_frame_and_zeros_for_empty_clip():
    features = torch.randn(2, 6, 3)
    pooled = SplinePooling()(features, torch.tensor([1, 0]))
    assert_close(pooled, torch.stack([features[0, :1].expand(5, 3), torch.zeros(5, 3)]))


@pytest.mark.parametrize("rates", [(25, 100), (30000 / 1001, 50), (25, 22050 / 256), (60, 25), (25, 25)])
def test_resampling_matches_scipy(rates):
    features = torch.randn(1, 20, 2).double()
    values = np.pad(features[0].numpy(), [(1, 1), (0, 0)], mode="edge")
    centres = (np.arange(20) + 0.5) / rates[0]
    spline = CubicHermiteSpline(centres, values[1:-1], (values[2:] - values[:-2]) * rates[0] / 2)
    actual, lengths = SplineResampling(*rates)(features)
    assert lengths.tolist() == [actual.shape[1]] == [np.ceil(20 * rates[1] / rates[0])]
    times = ((np.arange(actual.shape[1]) + 0.5) / rates[1]).clip(centres[0], centres[-1])
    np.testing.assert_allclose(actual[0], spline(times), atol=1e-9)


@each_layer
def test_a_clip_is_independent_of_padding_and_batch(layer, device):
    features, lengths = torch.randn(4, 9, 2, device=device), torch.tensor([9, 5, 1, 0])
    features[torch.arange(9) >= lengths[:, None]] = torch.nan
    batched = get_values(layer(features.requires_grad_(), lengths))
    for clip in range(3):
        single = get_values(layer(features[clip, None, : lengths[clip]]))[0]
        assert_close(batched[clip, : len(single)], single)
        assert not batched[clip, len(single) :].any()
    assert not batched[3].any()
    assert torch.autograd.grad(batched.sum(), features)[0].isfinite().all()


@each_layer
def test_gradient(layer):
    features = torch.randn(2, 6, 2).double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: get_values(layer(x, torch.tensor([6, 3]))), features, fast_mode=True
    )


@each_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(layer, dtype, device):
    features = torch.randn(2, 9, 2, device=device).to(dtype)
    with torch.autocast(device.type, dtype):
        actual = get_values(layer(features))
    assert_close(actual, get_values(layer(features.float())).to(dtype))


@each_layer
def test_compiles_whole_and_exports(layer):
    inputs = torch.randn(2, 9, 2), torch.tensor([9, 4])
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(*inputs), layer(*inputs))
    assert_close(torch.export.export(layer, inputs).module()(*inputs), layer(*inputs))


@each_layer
def test_rejects_invalid_shape(layer):
    with pytest.raises(InputError, match=r"got \(9, 2\)"):
        layer(torch.randn(9, 2))
