"""Every public module behaves as a torch module should.

gradcheck runs here on the modules that `vision/test_paper_modules`, `words/test_classifiers` and
`words/test_layers` leave out. The other checks run on all.
"""

import copy
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import pytest
import safetensors.torch
import torch
from torch import distributed, nn
from torch._dynamo.testing import CompileCounter
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import lipspline
from lipspline import FCMS, ActiveShapeModel, LipFeatures, LipTracker, VisualFrontend
from lipspline.data.render import render_corpus


@cache
def render_mouths():
    return render_corpus(speakers=2, words=3, takes=1, frames=12, size=(40, 48)).video.roll(-4, 1) / 255


def make_colour_video(clips, frames):
    return render_mouths()[:clips, :frames].clone()


def make_grey_video(clips, frames):
    return make_colour_video(clips, frames).mean(2, keepdim=True)


def make_membership_maps(clips, frames):
    red, green, _ = make_colour_video(clips, frames).unbind(2)
    return (8 * (red - green - 0.25)).sigmoid()


def make_curves(clips, frames):
    noise = torch.randn(clips, frames, 3, generator=torch.Generator().manual_seed(0))
    return noise.cumsum(1) / 2


def make_head(name):
    return getattr(lipspline, name)().fit(make_curves(24, 12), torch.arange(24) % 4).make_trainable()


def make_trainable_frontend(recipe):
    return VisualFrontend(8, recipe, train_tracker=True)


class PaddedEncoder(lipspline.LipEncoder):
    """`LipEncoder` with the arguments of the other modules."""

    def forward(self, features, lengths):
        frames = torch.arange(features.shape[1], device=features.device).expand(features.shape[:2])
        return super().forward(features, frames / 25, (frames < lengths[:, None]).float())


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    sample: Callable[[int, int], torch.Tensor]  # (clips, frames) to the module's first argument
    takes_lengths: bool = True

    def inputs(self, clips=2, frames=5, device="cpu", dtype=torch.float32):
        lengths = (frames - 2 * torch.arange(clips, device=device)).clamp_min(2)
        return self.arguments(self.sample(clips, frames).to(device, dtype), lengths)

    def arguments(self, values, lengths):
        return (values, lengths) if self.takes_lengths else (values,)


CASES = {
    "FCMS": Case(partial(FCMS, rounds=2), make_colour_video, takes_lengths=False),
    "ActiveShapeModel": Case(partial(ActiveShapeModel, rounds=2), make_membership_maps, takes_lengths=False),
    "LipTracker": Case(LipTracker, make_colour_video),
    "LipFeatures": Case(LipFeatures, make_colour_video),
    "VisualFrontend": Case(VisualFrontend, make_grey_video),
    "VisualFrontend-causal": Case(partial(VisualFrontend, 8, causal=True), make_grey_video),
    "VisualFrontend-wang2008": Case(partial(make_trainable_frontend, "wang2008"), make_colour_video),
    "VisualFrontend-wang2008-grey": Case(partial(VisualFrontend, 8, "wang2008"), make_grey_video),
    "VisualFrontend-luettin1996": Case(partial(make_trainable_frontend, "luettin1996"), make_grey_video),
    "LipEncoder": Case(partial(PaddedEncoder, ["a", "b", "c"]), make_curves),
    "SplinePooling": Case(lipspline.SplinePooling, make_curves),
    "SplineResampling": Case(lipspline.SplineResampling, make_curves),
    **{
        name: Case(partial(make_head, name), make_curves)
        for name in lipspline.__all__
        if name.endswith("Classifier")
    },
}
PUBLIC = [name for name in CASES if "-" not in name]
NOT_TESTED_ELSEWHERE = ["LipTracker", "LipFeatures", "VisualFrontend", "WarpedSplineClassifier"]


def parametrize_cases(*names):
    return pytest.mark.parametrize("case", [CASES[name] for name in names or CASES], ids=names or list(CASES))


def as_list(outputs):
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def get_trainable(module):
    return {name: value for name, value in module.named_parameters() if value.requires_grad}


def compute_loss(outputs):
    return sum(output.float().sin().mean() for output in as_list(outputs))


def compute_gradients(module, values, *arguments):
    """The outputs, and the gradients of the input and of every trainable parameter."""
    outputs = as_list(module(values.requires_grad_(), *arguments))
    return outputs, torch.autograd.grad(
        compute_loss(tuple(outputs)), [values, *get_trainable(module).values()]
    )


def assert_finite(*tensors):
    assert all(tensor.isfinite().all() for tensor in tensors)


def test_the_cases_cover_every_public_module():
    public = [getattr(lipspline, name) for name in lipspline.__all__]
    modules = {value.__name__ for value in public if isinstance(value, type) and issubclass(value, nn.Module)}
    assert modules == {*PUBLIC, "FineTuningModule"}  # tests/training covers that LightningModule


@parametrize_cases(*NOT_TESTED_ELSEWHERE, "VisualFrontend-wang2008", "VisualFrontend-luettin1996")
def test_gradcheck_to_the_input_and_the_parameters(case):
    module, (values, lengths) = case.build().double(), case.inputs(2, 4, dtype=torch.float64)
    parameters = get_trainable(module)

    # One random direction for all parameters, since gradcheck takes two passes for each of its inputs.
    directions = {name: 0.01 * torch.randn_like(value) for name, value in parameters.items()}

    def run(values, step):
        moved = {name: value.detach() + step * directions[name] for name, value in parameters.items()}
        outputs = as_list(functional_call(module, moved, (values, lengths)))
        return torch.cat([output.flatten() for output in outputs])

    inputs = values.requires_grad_(), values.new_zeros((), requires_grad=True)
    assert torch.autograd.gradcheck(run, inputs, eps=1e-7, atol=1e-8, fast_mode=True)


@pytest.mark.parametrize("name", ["SplineClassifier", "WarpedSplineClassifier"])
def test_gradcheck_through_em(name):
    def episode(features):
        model = getattr(lipspline, name)().fit(features[:6], torch.arange(6) % 2)
        return model(features[6:])

    assert torch.autograd.gradcheck(episode, make_curves(8, 7).double().requires_grad_(), fast_mode=True)


@parametrize_cases()
def test_black_flat_saturated_and_empty_clips_stay_finite(case, device):
    values = case.sample(6, 3)
    for clip, level in enumerate([0.0, 0.5, 1.0]):
        values[clip] = level
    values[3, 1] = 0  # a masked frame among good ones
    arguments = case.arguments(values.to(device), torch.tensor([3, 3, 3, 3, 1, 0], device=device))
    outputs, actual = compute_gradients(case.build().to(device), *arguments)
    assert_finite(*outputs, *actual)


@parametrize_cases()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_output_is_close_to_float32(case, dtype, device):
    module, (values, *arguments) = case.build().to(device), case.inputs(device=device)
    expected = as_list(module(values, *arguments))
    with torch.autocast(device.type, dtype):
        outputs = module(values.requires_grad_(), *arguments)
    assert_finite(*torch.autograd.grad(compute_loss(outputs), [values, *get_trainable(module).values()]))
    for actual, reference in zip(as_list(outputs), expected, strict=True):
        assert (actual - reference).float().norm() <= 0.1 * reference.float().norm()


@parametrize_cases()
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_to_another_dtype(case, dtype, device):
    module = case.build().to(device)
    expected = as_list(module(*case.inputs(device=device)))[0]
    outputs, actual = compute_gradients(module.to(dtype), *case.inputs(device=device, dtype=dtype))
    assert_finite(*outputs, *actual)
    assert (outputs[0] - expected).norm() <= (1e-3 if dtype == torch.float64 else 0.2) * expected.norm()
    assert dtype != torch.float64 or outputs[0].dtype == dtype


@parametrize_cases()
def test_state_dict_and_deepcopy(case):
    module, fresh, inputs = case.build(), case.build(), case.inputs()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.mul_(1.01)
    expected = module(*inputs)
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(module.state_dict())))
    assert_close(fresh(*inputs), expected, atol=0, rtol=0)
    assert_close(copy.deepcopy(module)(*inputs), expected, atol=0, rtol=0)


@parametrize_cases()
@pytest.mark.parametrize("padding_value", [1e6, torch.nan])
def test_output_is_invariant_to_padding_and_other_clips(case, padding_value):
    module, values = case.build().double(), case.sample(3, 6).double()
    expected = as_list(module(*case.arguments(values[1:2, :4].clone().requires_grad_(), torch.tensor([4]))))
    values[1, 4:] = padding_value
    outputs, actual = compute_gradients(module, *case.arguments(values, torch.tensor([6, 4, 5])))
    for batched, reference in zip(outputs, expected, strict=True):
        if reference.is_floating_point():
            assert_close(batched[1:2, : reference.shape[1]], reference)
    if case.takes_lengths:
        assert_finite(*outputs, *actual)
        assert not actual[0][1, 4:].any()


@parametrize_cases("ActiveShapeModel", "VisualFrontend-wang2008", "VisualFrontend-luettin1996")
def test_nan_frame_affects_only_its_clip(case):
    values, *arguments = case.inputs()
    values[0, 1] = torch.nan
    outputs, actual = compute_gradients(case.build(), values, *arguments)
    assert_finite(outputs[0][1], actual[0][1])


class NoHostTensors(TorchDispatchMode):
    """Rejects tensors made from Python data, which on a GPU are copies that synchronise."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_solver = any(name in func.__name__ for name in ("solve", "cholesky", "inv_ex"))
        assert not is_solver or args[0].is_cpu, f"{func} synchronises on CUDA"
        assert func is not torch.ops.aten.lift_fresh.default or args[0].ndim == 0
        return func(*args, **kwargs or {})


@parametrize_cases()
def test_forward_never_synchronises_with_the_host(case, device):
    module, inputs = case.build().to(device), case.inputs(device=device)
    with NoHostTensors():
        expected = as_list(module(*inputs))
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            module(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # Meta tensors have no values to read, and refuse to meet a tensor that was left on the host.
    with NoHostTensors():
        outputs = as_list(module.to("meta")(*(value.to("meta") for value in inputs)))
    assert [output.shape for output in outputs] == [output.shape for output in expected]


@parametrize_cases(*PUBLIC)
def test_one_graph_serves_all_lengths_and_batch_sizes(case):
    torch.compiler.reset()
    module, counter = case.build(), CompileCounter()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=counter)
    unrolled = isinstance(module, lipspline.HMMClassifier)  # Viterbi's loop over the frames
    for clips, frames in ((5, 11), (6, 7), (4, 12)):  # torch picks another convolution for tiny batches
        inputs = case.inputs(clips, 11 if unrolled else frames)
        assert_close(compiled(*inputs), module(*inputs), atol=1e-4, rtol=1e-4)
    assert counter.frame_count == 1


@parametrize_cases(*PUBLIC, "VisualFrontend-causal")
def test_exports_for_any_length_and_batch_size(case):
    module, free = case.build(), torch.export.Dim.DYNAMIC
    unrolled = isinstance(module, lipspline.HMMClassifier)
    sizes = case.arguments({0: free, 1: None if unrolled else free}, {0: free})
    exported = torch.export.export(module, case.inputs(4, 7), dynamic_shapes=sizes).module()
    other = case.inputs(5, 7 if unrolled else 9)
    assert_close(exported(*other), module(*other), atol=1e-4, rtol=1e-4)


def test_the_backward_pass_compiles_too():
    torch.compiler.reset()
    module, video = VisualFrontend.preset("av_hubert", out_dim=8), make_grey_video(2, 4).transpose(1, 2)
    video = (video - 0.421) / 0.165
    video[1, :, 3:] = 0
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_close(compute_gradients(compiled, video), compute_gradients(module, video), atol=1e-4, rtol=1e-3)


class Scaled(nn.Module):
    """`module` behind a learned gain, so that even a layer without parameters has something to train."""

    def __init__(self, module):
        super().__init__()
        self.module, self.gain = module, nn.Parameter(torch.ones(()))

    def forward(self, values, *arguments):
        return self.module(self.gain * values, *arguments)


def train_with_ddp(rank, rendezvous):
    distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    for name, case in CASES.items():
        torch.manual_seed(0)
        single = Scaled(case.build()).double()
        parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(single))
        inputs = case.inputs(2, 4, dtype=torch.float64)
        for _ in range(2):  # a parameter without a gradient is noticed in the second step
            compute_loss(parallel(*(value[rank, None] for value in inputs))).backward()
        (2 * compute_loss(single(*inputs))).backward()
        actual, expected = ([value.grad for value in get_trainable(m).values()] for m in (parallel, single))
        assert_close(actual, expected, atol=1e-6, rtol=1e-4, msg=lambda text, name=name: f"{name}: {text}")
    distributed.destroy_process_group()


def test_ddp_gradients_equal_single_process_gradients(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, __file__, str(rank), (tmp_path / "store").as_uri()] for rank in range(2)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


LIGHT_IMPORTS = """
import sys, torch

def settings():
    return [
        torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads(),
        torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32, torch.cuda.is_initialized(),
        torch.is_grad_enabled(), torch.get_rng_state().tolist(),
    ]

before = settings()
import lipspline
modules = [getattr(lipspline, name)() for name in sys.argv[1:] if name != "VisualFrontend"]
from lipspline import VisualFrontend
assert settings() == before
VisualFrontend()(torch.rand(1, 2, 3, 40, 48)).sum().backward()
assert settings()[:-1] == before[:-1]
heavy = {"av", "kornia", "lightning", "matplotlib", "scipy", "torch._dynamo", "torchvision"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""


def test_imports_are_light_and_change_no_setting():
    names = [name for name in PUBLIC if name != "LipEncoder"]  # it has no default arguments
    subprocess.run([sys.executable, "-c", LIGHT_IMPORTS, *names], check=True, timeout=300)


if __name__ == "__main__":
    train_with_ddp(int(sys.argv[1]), sys.argv[2])
