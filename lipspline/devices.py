"""Choosing the device that an object works on."""

import logging
import re
import warnings
from functools import cache

import torch

from lipspline.errors import InputError


@cache
def _is_supported(index: int) -> bool:
    """Whether this build of torch has machine code for the GPU, or PTX that the driver can compile for it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's warning is a paragraph long
        capability = torch.cuda.get_device_capability(index)
    matches = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name) for name in torch.cuda.get_arch_list()]
    architectures = [match.groups() for match in matches if match]
    if not architectures:  # ROCm uses other names
        return True
    return any(
        (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in architectures
    )


def _describe_unsupported(index: int) -> str:
    return f"torch {torch.__version__} does not support the {torch.cuda.get_device_name(index)}"


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("lipspline").warning("lipspline: %s, so the CPU is used", message)


def _get_default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    for index in (torch.cuda.current_device(), *range(torch.cuda.device_count())):
        if _is_supported(index):
            return torch.device("cuda", index)
    _warn_once(_describe_unsupported(0))
    return torch.device("cpu")


def choose_device(device: torch.device | str | None = None) -> torch.device:
    """Validate `device`. The default is the current GPU if torch supports it, another GPU, or the CPU.

    A CUDA device always gets an index, so that a later `torch.cuda.set_device` does not move its user.
    """
    if not device:
        return _get_default_device()
    try:
        parsed = torch.device(device)
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise InputError(f"device: expected cpu, cuda or cuda:N, got {device!r}")
    if parsed.type == "cpu":
        return parsed
    if (parsed.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {device}: torch sees {torch.cuda.device_count()} CUDA devices")
    index = torch.cuda.current_device() if parsed.index is None else parsed.index
    if not _is_supported(index):
        raise InputError(f"device {device}: {_describe_unsupported(index)}")
    return torch.device("cuda", index)
