"""CUDA graphs: a few hundred small kernels, captured once for each input size and replayed as one launch."""

import gc
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import accumulate, chain, compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lipspline.kernels import are_fast_paths_enabled
from lipspline.kernels.checked import report_fallback, require_agreement

_MAX_GRAPHS = 24  # of one function; further sizes run eagerly
_EAGER_CALL_COUNT = 2  # of each size: these build and check the kernels, and a short job captures nothing
_MAX_PACKED_BYTES = 128 << 10
_ALIGNMENT_BYTES = 256  # as in CUDA's allocations
_LOCK = threading.RLock()  # a graph has one set of inputs, and a process captures one graph at a time

Input = Tensor | list[Tensor]  # a list stands for the concatenation of its tensors, which are on the device


def get_padded_batch_size(row_count: int, device: torch.device, min_size: int = 1) -> int:
    """On a GPU, round `row_count` up to a power of two, so that a few graphs serve all batches."""
    return max(min_size, 1 << (row_count - 1).bit_length()) if device.type == "cuda" else row_count


def allocate_staging_buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate an uninitialised CPU tensor for asynchronous copies to or from `device`."""
    return torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")


def _start_download(tensor: Tensor) -> Tensor:
    if not tensor.is_cuda:
        return tensor
    return allocate_staging_buffer(tensor.shape, tensor.dtype, tensor.device).copy_(tensor, non_blocking=True)


def _is_packed(value: Input) -> bool:
    """Whether `value` is on the host, and small enough to share one upload with other inputs."""
    return isinstance(value, Tensor) and value.is_cpu and value.nbytes <= _MAX_PACKED_BYTES


def _get_signature(value: Input) -> tuple[Any, ...]:
    tensors = value if isinstance(value, list) else [value]
    row_count = sum(tensor.shape[:1].numel() for tensor in tensors)
    return row_count, tensors[0].shape[1:], tensors[0].dtype, _is_packed(value)


def _get_aligned_bytes(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def _split_buffer(buffer: Tensor, templates: Sequence[Tensor]) -> list[Tensor]:
    """View consecutive parts of the uint8 `buffer` with the shapes and dtypes of `templates`."""
    offsets = accumulate(map(_get_aligned_bytes, templates), initial=0)
    return [
        buffer[offset : offset + template.nbytes].view(template.dtype).view(template.shape)
        for offset, template in zip(offsets, templates, strict=False)
    ]


class _StaticInputs:
    """A graph's input tensors, shaped as `templates` and zero at first. The packed ones share one buffer."""

    def __init__(self, templates: Sequence[Tensor], packed_mask: Sequence[bool]) -> None:
        packed = list(compress(templates, packed_mask))
        with torch.inference_mode(False):  # later calls may come from outside inference mode
            self._buffer = templates[0].new_zeros(sum(map(_get_aligned_bytes, packed)), dtype=torch.uint8)
            views = iter(_split_buffer(self._buffer, packed))
            self.tensors = [
                next(views) if is_packed else template.new_zeros(template.shape)
                for template, is_packed in zip(templates, packed_mask, strict=True)
            ]
        self._packed_mask = packed_mask

    def load_values(self, inputs: Sequence[Input]) -> None:
        packed = []
        for tensor, value, is_packed in zip(self.tensors, inputs, self._packed_mask, strict=True):
            if isinstance(value, list):
                torch.cat(value, out=tensor)
            elif is_packed:
                packed.append(value)
            else:
                tensor.copy_(value, non_blocking=True)
        if packed:
            staged = allocate_staging_buffer(self._buffer.shape, torch.uint8, self._buffer.device)
            for view, value in zip(_split_buffer(staged, packed), packed, strict=True):
                view.copy_(value)
            self._buffer.copy_(staged, non_blocking=True)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: _StaticInputs
    output: Tensor

    def replay(self, inputs: Sequence[Input]) -> Tensor:
        """The result is valid until any graph on the same device is replayed."""
        self.inputs.load_values(inputs)
        self.graph.replay()
        return self.output


class _GraphPool:
    """The memory pool and the capture stream that all graphs of one device share.

    cuBLAS keeps a workspace for each stream, which Lightning and torch may free at any time. Nothing but
    captures runs on this stream, so its workspace comes from the pool. The pool lasts as long as the process,
    so a freed workspace remains scratch memory of these graphs.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._handle = torch.cuda.graph_pool_handle()
        self._capture_stream = torch.cuda.Stream(priority=-1)  # torch reuses its streams of normal priority
        self._last_stream = torch.cuda.current_stream()
        self._pool_owner = self._capture_placeholder()

    def wait_for_last_caller(self) -> None:
        """Order this stream after that of the previous replay, which used the same memory."""
        stream = torch.cuda.current_stream()
        if stream != self._last_stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream

    def capture(self, function: Callable[..., Tensor], inputs: _StaticInputs) -> _Graph:
        try:
            with self._capturing() as graph:
                output = function(*inputs.tensors)
        except Exception:
            # A failed capture leaves the allocator and the random generator in capture mode.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._handle)
            self._capture_placeholder()
            raise
        return _Graph(graph, inputs, output)

    def _capture_placeholder(self) -> torch.cuda.CUDAGraph:
        with self._capturing() as graph:
            torch.zeros(1, device=self._device)
        return graph

    @contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Unlike `torch.cuda.graph`, this does not empty the host program's memory cache."""
        graph = torch.cuda.CUDAGraph()
        was_collecting = gc.isenabled()
        gc.disable()  # freeing another graph would invalidate this capture
        try:
            self._capture_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._capture_stream):
                with torch.inference_mode(
                    False
                ):  # torch creates and keeps the random generator's tensors here
                    graph.capture_begin(pool=self._handle, capture_error_mode="thread_local")
                try:
                    yield graph
                except BaseException:
                    with suppress(RuntimeError):  # ending an invalid capture raises too, and hides the cause
                        graph.capture_end()
                    raise
                graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()


_get_graph_pool = cache(_GraphPool)


class GraphedFunction:
    """Calls `function`, from tensors on `device` to one tensor, without gradients. Inputs may be anywhere.

    `function` must not synchronise with the host. It may read the parameters and buffers of `module`: its
    graphs are discarded when one of those is replaced. Other tensors that it reads may only change in place.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Tensor],
        device: torch.device,
        module: nn.Module | None = None,
    ) -> None:
        self.name = name
        self.function = function
        self.device = device
        self.module = module
        self._call_counts: Counter[Any] = Counter()
        self._graphs: dict[Any, _Graph] = {}
        self._state_layout: list[tuple[int, int]] = []
        self._is_enabled = device.type == "cuda"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.function, self.device, self.module)

    def __call__(self, *inputs: Input) -> Tensor:
        return self._run(inputs, Tensor.clone)

    def fetch(self, calls: Iterable[Sequence[Input]]) -> list[np.ndarray]:
        """Compute the result of each call's inputs, with one synchronisation at the end."""
        with torch.inference_mode(self.device.type == "cpu"):  # a tenth faster for a few frames
            downloads = [self._run(inputs, _start_download) for inputs in calls]
        if downloads and self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return [download.numpy() for download in downloads]

    @torch.no_grad()
    def _run(self, inputs: Sequence[Input], copy_output: Callable[[Tensor], Tensor]) -> Tensor:
        if not (self._is_enabled and are_fast_paths_enabled()):
            return copy_output(self.function(*map(self._upload, inputs)))
        signature = tuple(map(_get_signature, inputs))
        with _LOCK, torch.cuda.device(self.device), torch.autocast("cuda", enabled=False):
            self._discard_stale_graphs()
            if graph := self._graphs.get(signature):
                _get_graph_pool(graph.output.device).wait_for_last_caller()
                return copy_output(graph.replay(inputs))
            uploaded = list(map(self._upload, inputs))
            output = self.function(*uploaded)
            self._call_counts[signature] += 1
            if self._call_counts[signature] == _EAGER_CALL_COUNT and len(self._graphs) < _MAX_GRAPHS:
                self._capture_graph(signature, inputs, uploaded, output)
            return copy_output(output)

    def _upload(self, value: Input) -> Tensor:
        return torch.cat(value) if isinstance(value, list) else value.to(self.device, non_blocking=True)

    def _discard_stale_graphs(self) -> None:
        """A graph holds the addresses of the module's tensors, and `fit` or `to` may have replaced those."""
        tensors = list(chain(self.module.parameters(), self.module.buffers())) if self.module else []
        layout = [(id(tensor), tensor.data_ptr()) for tensor in tensors]
        if layout != self._state_layout:
            self._graphs.clear()
            self._call_counts.clear()
            self._state_layout = layout
            self._state_tensors = tensors  # keeps their ids from being reused

    def _capture_graph(
        self, signature: Any, inputs: Sequence[Input], uploaded: Sequence[Tensor], expected: Tensor
    ) -> None:
        """Capture on zeros, and keep the graph if its replay on `inputs` gives the `expected` output."""
        try:
            pool = _get_graph_pool(expected.device)
            graph = pool.capture(self.function, _StaticInputs(uploaded, list(map(_is_packed, inputs))))
            pool.wait_for_last_caller()
            require_agreement(self.name, [graph.replay(inputs)], [expected])
        except Exception as error:  # a failed capture raises errors of many types
            self._is_enabled = False
            self._graphs.clear()
            report_fallback(self.name, error)
        else:
            self._graphs[signature] = graph
