"""Every kernel builds for an old and a new GPU, as the package launches it, and fits its registers."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from lipspline import LipFeatures, SplineClassifier

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="nothing is compiled")

TYPES = {torch.uint8: "*u8", torch.float16: "*fp16", torch.float32: "*fp32", int: "i32", float: "fp32"}


@pytest.fixture
def launches(monkeypatch):
    """The launches of a run, none of which happens."""
    from triton.runtime.jit import KernelInterface

    recorded = {}

    def record(kernel, _grid):
        def launch(*values, num_warps, enable_fp_fusion, **named):
            assert enable_fp_fusion
            given = dict(zip(kernel.arg_names, values, strict=False)) | named
            fixed = {p.name: given[p.name] for p in kernel.params if p.is_constexpr}
            types = {
                n: "constexpr" if n in fixed else TYPES[getattr(v, "dtype", type(v))]
                for n, v in given.items()
            }
            recorded[repr((kernel.__name__, fixed, next(iter(types.values()))))] = (
                kernel,
                types,
                fixed,
                num_warps,
            )

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", record)
    monkeypatch.setattr("lipspline.kernels.checked.require_agreement", lambda *_: None)
    monkeypatch.setattr("lipspline.kernels.checked._checked_variants", set())
    monkeypatch.setattr("lipspline.kernels._is_interpreting", lambda: True)
    return recorded


def count_spilled_bytes(ptx, capability, directory):
    from triton.backends.nvidia.compiler import get_ptxas

    (directory / "kernel.ptx").write_text(ptx)
    target = re.search(r"sm_\w+", ptx)[0]
    command = [get_ptxas(capability).path, "-v", "--gpu-name", target, "kernel.ptx", "-o", "kernel.cubin"]
    report = subprocess.check_output(command, cwd=directory, stderr=subprocess.STDOUT, text=True)
    return int(re.search(r"(\d+) bytes spill stores", report)[1])


@pytest.mark.parametrize("capability", [75, 90])
@torch.no_grad()
def test_no_kernel_spills(capability, launches, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    monkeypatch.setattr("lipspline.kernels.network.has_tensor_cores", lambda _: capability >= 80)
    for recipe in ("default", "wang2008"):
        LipFeatures(recipe)(torch.zeros(1, 1, 3, 90, 110, dtype=torch.uint8))
    curves = torch.randn(4, 12, 2)
    SplineClassifier(knots=5, rounds=1).fit(curves, torch.arange(4) % 2)(curves)
    names = {kernel.__name__ for kernel, *_ in launches.values()}
    sources = Path(__file__).parents[2].glob("lipspline/kernels/*.py")
    assert names == {name for file in sources for name in re.findall(r"def (\w+_kernel)\(", file.read_text())}

    spills = {}
    for key, (kernel, types, fixed, warps) in launches.items():
        aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(types.values()) if kind[0] == "*"}
        built = triton.compile(
            ASTSource(kernel, types, fixed, aligned),
            GPUTarget("cuda", capability, 32),
            {"num_warps": warps, "enable_fp_fusion": True},
        )
        spills[key] = count_spilled_bytes(built.asm["ptx"], capability, tmp_path)
    assert {key: size for key, size in spills.items() if size} == {}
