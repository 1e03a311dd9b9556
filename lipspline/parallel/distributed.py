"""Running one function on several devices and nodes, and gathering its results.

Under torchrun or srun the processes exist already: each runs the whole program, and `is_main_process` says
which of them prints and writes. Otherwise they are spawned for one call while the caller waits, so a script
needs the usual `if __name__ == "__main__":` guard.
"""

import os
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from itertools import count
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist

from lipspline.conventions import Progress
from lipspline.devices import choose_device
from lipspline.errors import BadClipsError, InputError
from lipspline.parallel.launch import (
    Launch,
    detect_launch,
    detect_nodes,
    get_core_count,
    get_local_process_count,
    set_local_world_size,
)
from lipspline.parallel.shard import DeviceError, Shard
from lipspline.parallel.threads import use_op_threads

_CONNECTION_TIMEOUT = timedelta(minutes=10)
_SLOWEST_RANK_TIMEOUT = timedelta(days=1)
_group_numbers = count()

type ShardFunction = Callable[[Shard], Any]


def run_distributed[Result](
    function: Callable[[Shard], Result],
    device: torch.device | str | None = None,
    devices: int = 1,
    num_nodes: int = 1,
    progress: Progress | None = None,
) -> list[Result]:
    """Call `function` once on each of `devices` devices of each node. Every caller gets all results, by rank.

    With several devices, `function` and its result must pickle, and the result's tensors be on the CPU.
    The ranks' `BadClipsError`s are raised as one.
    """
    device = choose_device(device)
    if devices < 1 or num_nodes < 1:
        raise InputError(f"devices and num-nodes must be at least 1, got {devices} and {num_nodes}")
    progress = progress or (lambda done, total: None)
    if devices * num_nodes == 1:
        return [Shard(0, 1, device, progress).run(function)]

    if launch := detect_launch():
        _check_launch(launch, devices, num_nodes)
        shard = Shard(launch.rank, launch.world_size, _get_device(device.type, launch.local_rank), progress)
        outcomes = _gather(launch, lambda: [_run_shard(function, shard)])
    elif num_nodes == 1:
        outcomes = _spawn(function, device.type, devices, 0, 1, progress)
    elif nodes := detect_nodes(num_nodes):
        outcomes = _gather(
            nodes, lambda: _spawn(function, device.type, devices, nodes.rank, num_nodes, progress)
        )
    else:
        raise DeviceError("several nodes need torchrun, srun, or MASTER_ADDR, MASTER_PORT and NODE_RANK set")

    clip_errors = []
    for outcome in outcomes:
        if isinstance(outcome, BadClipsError):
            clip_errors += outcome.errors
        elif isinstance(outcome, InputError):
            raise outcome
    if clip_errors:
        raise BadClipsError(clip_errors)
    return outcomes


def map_shards[Result](
    function: Callable[..., Result],
    items: Sequence[Any],
    device: torch.device | str | None = None,
    devices: int = 1,
    num_nodes: int = 1,
    progress: Progress | None = None,
) -> list[Result]:
    """Call `function(shard_items, device=..., progress=...)` on each rank that gets some of `items`."""
    results = run_distributed(partial(_apply_to_slice, function, items), device, devices, num_nodes, progress)
    return [result for rank_results in results for result in rank_results]


def _apply_to_slice(function: Callable[..., Any], items: Sequence[Any], shard: Shard) -> list[Any]:
    shard_items = items[shard.get_slice(len(items))]
    return [function(shard_items, device=shard.device, progress=shard.progress)] if shard_items else []


def _check_launch(launch: Launch, devices: int, num_nodes: int) -> None:
    if launch.world_size != devices * num_nodes:
        raise DeviceError(
            f"the launcher started {launch.world_size} processes, "
            f"but devices is {devices} and num-nodes is {num_nodes}"
        )
    if (local_count := get_local_process_count()) > devices:
        raise DeviceError(
            f"the launcher started {local_count} processes on one node, but devices is {devices}; "
            f"with srun, give --nodes {num_nodes} --ntasks-per-node {devices}"
        )


def _get_device(device_type: str, local_rank: int) -> torch.device:
    if device_type == "cuda":  # SLURM may show each task only its GPU
        return torch.device("cuda", local_rank % torch.cuda.device_count())
    return torch.device(device_type)


def _run_shard(function: ShardFunction, shard: Shard) -> Any:
    """Return the result, or the `InputError`: the other ranks are waiting, and may have errors to add."""
    try:
        with use_op_threads(min(torch.get_num_threads(), get_core_count())):
            return shard.run(function)
    except InputError as error:
        return error


@cache
def _connect_store(launch: Launch) -> dist.Store:
    """Join torchrun's store, or one on rank 0 that stays open and that the host program can share."""
    has_agent_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    is_server = launch.rank == 0 and not has_agent_store
    return dist.TCPStore(
        launch.address, launch.port, is_master=is_server, timeout=_CONNECTION_TIMEOUT, multi_tenant=True
    )


def _gather(launch: Launch, compute_outcomes: Callable[[], list[Any]]) -> list[Any]:
    """Concatenate all ranks' outcomes, through a CPU group that exists only during this call."""
    group: Any = None  # the default group
    if dist.is_initialized():
        group = dist.new_group(backend="gloo", timeout=_SLOWEST_RANK_TIMEOUT)
    else:
        # The keys of earlier groups stay in the store, those of a restarted torchrun job too.
        prefix = f"lipspline/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_group_numbers)}"
        store = dist.PrefixStore(prefix, _connect_store(launch))
        dist.init_process_group(
            "gloo", store=store, rank=launch.rank, world_size=launch.world_size, timeout=_SLOWEST_RANK_TIMEOUT
        )
    try:
        gathered: list[Any] = [None] * launch.world_size
        dist.all_gather_object(gathered, compute_outcomes(), group)
    finally:
        dist.destroy_process_group(group)
    return [outcome for rank_outcomes in gathered for outcome in rank_outcomes]


def _spawn(
    function: ShardFunction,
    device_type: str,
    devices: int,
    node_rank: int,
    num_nodes: int,
    progress: Progress,
) -> list[Any]:
    """Run this node's ranks in new processes. If one fails, the others are stopped."""
    available_count = torch.cuda.device_count() if device_type == "cuda" else max(2, os.cpu_count() or 1)
    if devices > available_count:
        raise DeviceError(f"devices is {devices}, but this machine has {available_count} ({device_type})")
    # Through files: a large argument would hold up each start until the previous process has imported torch.
    with TemporaryDirectory() as directory, _relay_progress(progress, devices) as queue:
        Path(directory, "function").write_bytes(pickle.dumps(function))
        arguments = (Path(directory), device_type, devices, node_rank, num_nodes, queue)
        torch.multiprocessing.spawn(_run_spawned, arguments, nprocs=devices)
        return [pickle.loads(Path(directory, str(rank)).read_bytes()) for rank in range(devices)]


def _run_spawned(
    local_rank: int,
    directory: Path,
    device_type: str,
    devices: int,
    node_rank: int,
    num_nodes: int,
    queue: SimpleQueue,
) -> None:
    def report_progress(done: int, total: int) -> None:
        queue.put((local_rank, done, total))

    set_local_world_size(devices)
    device = _get_device(device_type, local_rank)
    shard = Shard(node_rank * devices + local_rank, devices * num_nodes, device, report_progress)
    outcome = _run_shard(pickle.loads((directory / "function").read_bytes()), shard)
    (directory / str(local_rank)).write_bytes(pickle.dumps(outcome))


@contextmanager
def _relay_progress(progress: Progress, process_count: int) -> Iterator[SimpleQueue]:
    """Yield a queue of (rank, done, total), whose sums go to `progress`."""
    queue = torch.multiprocessing.get_context("spawn").SimpleQueue()

    def relay_counts() -> None:
        counts = {}
        for rank, *rank_counts in iter(queue.get, None):
            counts[rank] = rank_counts
            done, total = map(sum, zip(*counts.values(), strict=True))
            progress(
                done, total * process_count // len(counts)
            )  # extrapolated to ranks that have not reported

    thread = threading.Thread(target=relay_counts, daemon=True)
    thread.start()
    try:
        yield queue
    finally:
        queue.put(None)
        thread.join()
