"""Triton inner loops and CUDA graphs. They take their constants as arguments, and import nothing of ours."""

import os
from importlib.util import find_spec

import torch
from torch import Tensor

_HAS_TRITON = find_spec("triton") is not None


def are_fast_paths_enabled() -> bool:
    return os.environ.get("LIPSPLINE_KERNELS") != "0"


def _is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def can_use_kernels(tensor: Tensor) -> bool:
    """Whether an op on `tensor` may take a fast path, and not its reference implementation.

    An exported program holds the references, so that it runs without this package. Triton's interpreter
    (`TRITON_INTERPRET=1`) runs the kernels on CPU tensors too.
    """
    on_device = tensor.is_cuda or (tensor.is_cpu and _is_interpreting())
    if not (_HAS_TRITON and on_device and are_fast_paths_enabled()) or torch.compiler.is_exporting():
        return False
    return tensor.dtype != torch.float64 and tensor.numel() > 0


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
