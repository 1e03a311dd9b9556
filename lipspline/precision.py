"""Keeping geometry and decompositions out of half precision."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def promote_to_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def disable_autocast(tensor: Tensor) -> AbstractContextManager:
    """A context in which ops on the tensor's device keep their dtypes."""
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)
