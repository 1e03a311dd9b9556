"""Splitting a batch so that intermediates fit in the CPU's cache, or within a bound on a GPU."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_CPU_FLOATS = 2**21
MAX_GPU_FLOATS = 2**26


def make_batch_slices(count: int, floats_per_item: int, like: Tensor) -> list[slice]:
    """Return slices of `count` independent items, whose largest intermediate has `floats_per_item`."""
    if torch.compiler.is_compiling():
        return [slice(None)]
    step = max(
        (MAX_CPU_FLOATS if like.device.type == "cpu" else MAX_GPU_FLOATS) // max(floats_per_item, 1), 1
    )
    return [slice(start, start + step) for start in range(0, max(count, 1), step)]


def index_fields[Fields: tuple](fields: Fields, *index: slice | Tensor | None) -> Fields:
    """Index each tensor of a named tuple, and of those inside it."""
    indexed = [index_fields(x, *index) if isinstance(x, tuple) else x[index] for x in fields]
    return type(fields)(*indexed)


def concatenate_fields[Fields: tuple](batches: Iterable[Fields]) -> Fields:
    """Concatenate named tuples of tensors, field by field. Shorter sequences are padded with zeros."""
    first, *others = batches
    if not others:
        return first
    by_field = zip(first, *others, strict=True)
    joined = [concatenate_fields(x) if isinstance(x[0], tuple) else _concatenate_padded(x) for x in by_field]
    return type(first)(*joined)


def _concatenate_padded(tensors: Sequence[Tensor]) -> Tensor:
    if tensors[0].ndim > 1 and len({tensor.shape[1] for tensor in tensors}) > 1:
        max_length = max(tensor.shape[1] for tensor in tensors)
        tensors = [F.pad(x, [0, 0] * (x.ndim - 2) + [0, max_length - x.shape[1]]) for x in tensors]
    return torch.cat(list(tensors))
