"""The papers' vision modules behave as torch modules should."""

import copy

import pytest
import torch
from safetensors.torch import load, save
from torch.func import functional_call
from torch.nn import functional as F

from lipspline import VisualFrontend
from lipspline.vision.crops import Crops
from lipspline.vision.fcms import FCMS, fit_ellipse
from lipspline.vision.measure import luettin
from lipspline.vision.measure.interface import TracedFrames
from lipspline.vision.measure.luettin import LuettinFeatures
from lipspline.vision.measure.wang import WangFeatures
from lipspline.vision.region_fit import ActiveShapeModel
from lipspline.vision.timeline import Timeline


def make_traced_frames(video, shapes, weights=None):
    weights = torch.ones_like(shapes[:, :, 0, 0]) if weights is None else weights
    crops = Crops.whole(video.flatten(0, 1))
    return (TracedFrames(crops, *shapes.split(14, 2), weights, Timeline.regular(weights)),)


CASES = {  # the module, and its arguments given video and shapes
    "fcms": (FCMS, lambda video, shapes: (video,)),
    "fcms-started": (FCMS, lambda video, shapes: (video, fit_ellipse(shapes[:, :, :14]))),
    "fit": (ActiveShapeModel, lambda video, shapes: (1 - video[:, :, 0],)),
    "fit-started": (ActiveShapeModel, lambda video, shapes: (video[:, :, 0], shapes[:, :, :14])),
    "wang": (WangFeatures, make_traced_frames),
    "wang-refined": (lambda: WangFeatures(refine=True), make_traced_frames),
    "luettin": (lambda: LuettinFeatures(search="gradient"), make_traced_frames),
}
every_case = pytest.mark.parametrize(("build", "arguments"), CASES.values(), ids=CASES)


@pytest.fixture
def clips(paint_mouths):
    """Two clips of two small frames, and their shapes."""
    images, shapes, _ = paint_mouths(4)
    return F.avg_pool2d(images, 2).unflatten(0, (2, 2)), (shapes / 2).unflatten(0, (2, 2))


@every_case
def test_gradcheck_to_pixels_contours_and_parameters(build, arguments, clips):
    module = build().double()
    names, parameters = zip(*((n, p) for n, p in module.named_parameters() if p.requires_grad), strict=True)

    def run(video, shapes, *parameters):
        outputs = functional_call(module, dict(zip(names, parameters, strict=True)), arguments(video, shapes))
        return torch.cat([output.flatten() for output in outputs])

    inputs = [value[:1].double().requires_grad_() for value in clips]
    assert torch.autograd.gradcheck(run, (*inputs, *parameters), eps=1e-7, atol=1e-8, fast_mode=True)


@every_case
@pytest.mark.parametrize("level", [0.0, 0.5, 1.0, -2.0])
def test_flat_frames_and_collapsed_contours_stay_finite(build, arguments, clips, level, device):
    module = build().to(device)
    video = torch.full_like(clips[0], level, device=device, requires_grad=True)
    shapes = (clips[1] * torch.tensor([1, 0])[:, None, None, None]).to(device).requires_grad_()
    outputs = module(*arguments(video, shapes))
    sum(output.sum() for output in outputs).backward()
    gradients = [video.grad, *(p.grad for p in module.parameters() if p.requires_grad)]
    gradients += [] if shapes.grad is None else [shapes.grad]
    assert all(value.isfinite().all() for value in (*outputs, *gradients))


@every_case
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_output_is_invariant_to_autocast(build, arguments, clips, dtype, device):
    module, video, shapes = build().to(device), clips[0].to(device, dtype), clips[1].to(device)
    with torch.autocast(device.type, dtype):
        inputs = arguments(video, shapes)
        outputs = module(*inputs)
    promoted = (value.float() if torch.is_tensor(value) else value for value in inputs)
    torch.testing.assert_close(outputs, module(*promoted))


@every_case
def test_state_dict_and_deepcopy_reproduce_output(build, arguments, clips):
    module, fresh = build(), build()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.mul_(1.02)
    fresh.load_state_dict(load(save(module.state_dict())))
    torch.testing.assert_close(fresh(*arguments(*clips)), copy.deepcopy(module)(*arguments(*clips)))


@pytest.mark.parametrize("case", ["fcms", "fit", "wang2008", "luettin1996"])
def test_compiles_and_exports_as_one_graph_without_host_reads(case, clips, monkeypatch):
    monkeypatch.setattr(luettin, "_GRADIENT_STEPS", 1)  # tracing time grows with the iteration count
    build, arguments = CASES.get(case, (lambda: VisualFrontend(8, case), lambda video, _: (video,)))
    module, inputs = build(), arguments(*clips)
    for submodule in module.modules():
        submodule.rounds = 1
    expected = module(*inputs)
    torch.testing.assert_close(
        torch.compile(module, fullgraph=True, backend="eager")(*inputs), expected, atol=1e-4, rtol=0
    )
    exported = torch.export.export(module, inputs)
    torch.testing.assert_close(exported.module()(*inputs), expected, atol=1e-4, rtol=0)
    assert "aten.item" not in str(exported.graph) and "_local_scalar_dense" not in str(exported.graph)


@pytest.mark.parametrize("build", [CASES["wang-refined"][0], CASES["luettin"][0], LuettinFeatures])
def test_output_is_invariant_to_padding_and_other_clips(build, clips):
    module, (video, shapes) = build().double(), (value.double() for value in clips)
    expected = module(*make_traced_frames(video[:1], shapes[:1]))
    video, shapes = (torch.cat([value, value * torch.nan], 1) for value in (video, shapes))
    padded = module(*make_traced_frames(video, shapes, torch.tensor([[1.0, 1, 0, 0], [0, 0, 0, 0]]).double()))
    torch.testing.assert_close([value[:1, :2] for value in padded], list(expected))
    assert not padded[0][:, 2:].any() and not padded[0][1].any()
