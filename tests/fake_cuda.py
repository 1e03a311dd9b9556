"""A fake CUDA device: tensors that say they are on CUDA, and compute on the CPU.

    python tests/fake_cuda.py lipspline demo

Code takes the branches that it takes on a GPU, and is refused what CUDA refuses: mixed devices, `.numpy()`,
and a wait or an upload while a graph is captured. A graph replays its ops on the tensors that it recorded,
and a download that does not block arrives only at the next wait. Launches and waits are counted.

Triton kernels run if `TRITON_INTERPRET=1`. Otherwise they are counted, and their references give the values.
Time, gradients, the libraries' workspaces and CUDA's own arithmetic are not imitated. It needs a CUDA build
of torch, and leaves hooks in it: use a process of its own.
"""

import os
import runpy
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._library.simple_registry import singleton as operators
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import KernelInterface

aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
COPIES = {aten._to_copy, aten.copy_}
SIZED_BY_VALUES = {aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.bincount, aten.equal}
CHECKS_ITS_RESULT = {aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd}
UNINITIALISED = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided}
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE_PROPERTIES = SimpleNamespace(name="Fake GPU", major=9, minor=0)
CONSTANT_RESULTS = {
    **dict.fromkeys(
        ["_lazy_init", "set_device", "reset_peak_memory_stats", "empty_cache", "graph_pool_handle"]
    ),
    **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0),
    **dict.fromkeys(["memory_reserved", "memory_allocated", "max_memory_allocated"], 0),
    "is_available": True,
    "device_count": 1,
    "get_device_properties": DEVICE_PROPERTIES,
    "get_arch_list": ["sm_90"],
    "get_rng_state_all": [],
}


class FakeCudaTensor(Tensor):
    cpu_tensor: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor: Tensor) -> "FakeCudaTensor":
        layout = cpu_tensor.shape, cpu_tensor.stride(), cpu_tensor.storage_offset()
        tensor = Tensor._make_wrapper_subclass(cls, *layout, dtype=cpu_tensor.dtype, device="cuda:0")
        tensor.cpu_tensor = cpu_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return COUNTER.__torch_dispatch__(op, types, args, kwargs)

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError("can't convert a cuda:0 tensor to numpy")
        return self.detach().cpu().numpy()

    def data_ptr(self) -> int:
        return self.cpu_tensor.data_ptr()

    def __format__(self, spec: str) -> str:
        return format(self.cpu(), spec)


class Stream:
    """All streams are one: ops run as they are called."""

    def __init__(self, priority: int = 0) -> None:
        pass

    def synchronize(self) -> None:
        COUNTER.wait()

    def wait_stream(self, other: "Stream") -> None:
        pass


class Graph:
    """In place of `torch.cuda.CUDAGraph`."""

    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []

    def capture_begin(self, pool: None = None, capture_error_mode: str = "global") -> None:
        COUNTER.capturing = self

    def capture_end(self) -> None:
        COUNTER.capturing = None

    def replay(self) -> None:
        COUNTER.count_launch()
        with _disable_current_modes():
            for step in self.steps:
                step()


class OpCounter(TorchDispatchMode):
    """Runs each op, and counts by the line of lipspline that called it."""

    def __init__(self) -> None:
        super().__init__()
        # Ops, copies, Triton kernels and replays of graphs; a library's op may be several kernels
        self.launches: Counter[str] = Counter()
        self.waits: Counter[str] = Counter()  # times that the host stops until the GPU has caught up
        self.kernels: set[str] = set()  # the names of the Triton kernels
        self.capturing: Graph | None = None
        self._pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._downloads: list[tuple[Tensor, Tensor]] = []  # targets and values

    def clear(self) -> None:
        self.launches.clear()
        self.waits.clear()

    def count_launch(self) -> None:
        if not self.capturing:
            self.launches[_find_caller()] += 1

    def wait(self, *_: object) -> None:
        if self.capturing:
            raise RuntimeError(f"CUDA error: {_find_caller()} waits for the GPU while a graph is captured")
        self.waits[_find_caller()] += 1
        with _disable_current_modes():
            while self._downloads:
                Tensor.copy_(*self._downloads.pop(0))

    def _record_step(self, step: Callable[[], object]) -> None:
        if self.capturing:
            self.capturing.steps.append(step)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, op.overloadpacket
        inputs, target = _list_tensors((args, kwargs)), kwargs.get("device")
        from_gpu = any(isinstance(x, FakeCudaTensor) for x in inputs)
        to_gpu = from_gpu if target is None else torch.device(target).type == "cuda"
        if kwargs.get("pin_memory"):
            result = op(*args, **kwargs | {"pin_memory": False})
            self._pinned.add(result.untyped_storage())
            return result
        if not (from_gpu or to_gpu):
            return op(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
            with self:  # inside an operator, these arrive whole
                return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if from_gpu and kind not in COPIES:
            operands = (
                _list_tensors([args[0], args[2:3]]) if kind in INDEXING else inputs
            )  # indices may be copied
            if any(x.ndim and not isinstance(x, FakeCudaTensor) for x in operands):
                raise RuntimeError(f"{op}: expected all tensors to be on the same device")
        if op.namespace == "lipspline":
            return self._run_package_operator(op, args)

        on_host = [x for x in inputs if not isinstance(x, FakeCudaTensor) and (x.ndim or kind in COPIES)]
        is_asynchronous = self._is_asynchronous(kind, args, kwargs, on_host)
        masked = kind in INDEXING and any(x.dtype == torch.bool for x in _list_tensors(args[1]))
        needs_values = masked or kind in SIZED_BY_VALUES or kind in CHECKS_ITS_RESULT
        if needs_values or ((on_host or not to_gpu) and not is_asynchronous):
            self.wait()

        cpu_args, options = tree_map_only(FakeCudaTensor, lambda x: x.cpu_tensor, (args, kwargs))
        run = partial(op, *cpu_args, **options | ({"device": "cpu"} if target else {}))
        if is_asynchronous and not isinstance(args[0], FakeCudaTensor) and kind is aten.copy_:
            self._downloads.append((cpu_args[0], cpu_args[1].clone()))
            result = cpu_args[0].zero_()
        else:
            result = run()
        if kind in UNINITIALISED:
            result.zero_()
        elif not op.is_view and kind is not aten._unsafe_view:
            self.count_launch()
            self._record_step(partial(_run_into, _list_tensors(result), run))
        if kind is aten.copy_ or not to_gpu:
            return args[0] if kind is aten.copy_ else result
        result = tree_map_only(Tensor, FakeCudaTensor, result)
        return return_and_correct_aliasing(op, args, kwargs, result) if from_gpu else result

    def _is_asynchronous(self, kind: Any, args: Any, kwargs: Any, on_host: list[Tensor]) -> bool:
        """Whether this is a copy from or to pinned memory, which the host does not wait for."""
        non_blocking = kwargs.get("non_blocking") or (kind is aten.copy_ and any(args[2:]))
        pinned = any(x.untyped_storage() in self._pinned for x in on_host)
        return bool(kind in COPIES and non_blocking and pinned and not self.capturing)

    def _run_package_operator(self, op: Any, args: Any) -> list[Tensor]:
        """One of the package's own, which launch the Triton kernels."""
        with self:
            outputs = op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args)
        if not INTERPRETING:
            definition = operators.find(op.name()).fake_impl.kernel
            cpu_args = tree_map_only(FakeCudaTensor, lambda x: x.cpu_tensor, args)
            fill = partial(_run_into, [x.cpu_tensor for x in outputs], partial(definition, *cpu_args))
            fill()
            self._record_step(fill)
        return outputs

    def launch(self, kernel: KernelInterface, grid: tuple[int, ...]) -> Callable[..., None]:
        def run(*args: Any, **kwargs: Any) -> None:
            if not all(isinstance(x, FakeCudaTensor) for x in _list_tensors(args)):
                raise ValueError("a Triton kernel was given a CPU tensor")
            self.count_launch()
            self.kernels.add(kernel.__name__)
            if INTERPRETING:
                cpu_args = tree_map_only(FakeCudaTensor, lambda x: x.cpu_tensor, args)
                step = partial(kernel.run, *cpu_args, grid=grid, warmup=False, **kwargs)
                with _disable_current_modes():
                    step()
                self._record_step(step)

        return run


COUNTER = OpCounter()


def _run_into(targets: list[Tensor], function: Callable[[], object]) -> None:
    for target, value in zip(targets, _list_tensors(function()), strict=True):
        if value is not target:
            target.copy_(value)


def _list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _find_caller() -> str:
    frame = sys._getframe()
    while frame.f_back and not frame.f_globals["__name__"].startswith("lipspline"):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


@contextmanager
def use_fake_cuda(memory: float = 80e9) -> Iterator[OpCounter]:
    """Within this, torch sees one GPU with so many bytes of `memory`."""
    with ExitStack() as stack:
        for name, answer in CONSTANT_RESULTS.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        stream = Stream()
        fakes = {
            "mem_get_info": lambda _: (int(memory), int(memory)),
            "synchronize": COUNTER.wait,
            "current_stream": lambda _=None: stream,
            "stream": lambda _: nullcontext(),
            "is_current_stream_capturing": lambda: COUNTER.capturing is not None,
            "Stream": Stream,
            "CUDAGraph": Graph,
        }
        stack.enter_context(patch.multiple(torch.cuda, **fakes))
        stack.enter_context(patch("torch._C._cuda_endAllocateToPool"))
        stack.enter_context(patch("torch._C._cuda_clearCublasWorkspaces"))
        if not INTERPRETING:
            stack.enter_context(patch("lipspline.kernels.checked.require_agreement", lambda *_: None))
        stack.enter_context(patch.object(KernelInterface, "__getitem__", lambda *call: COUNTER.launch(*call)))
        stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        # The switches that torch's own fake tensors use on a machine with no GPU
        stack.enter_context(patch("torch.__future__._overwrite_module_params_on_conversion", True))
        torch._C._ensureCUDADeviceGuardSet()
        torch._C._set_only_lift_cpu_tensors(True)
        yield stack.enter_context(COUNTER)


if __name__ == "__main__":
    with use_fake_cuda():
        sys.argv.pop(0)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
