"""Applying one function to many inputs, over ranks and forked workers, with resuming and progress."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, chain

import torch

from lipspline.conventions import Progress
from lipspline.errors import InputError
from lipspline.parallel.distributed import map_shards
from lipspline.parallel.forks import can_fork, iter_in_forked_workers
from lipspline.parallel.launch import get_core_count

_RESUME_BATCH_SIZE = 512  # inputs; work starts before a large corpus has been checked to its end

# An input's index among those that the function was given, and its result or its error
type Outcomes[Result] = Iterator[tuple[int, Result | InputError]]


def iter_outcomes[Input, Result](
    function: Callable[[Sequence[Input]], Outcomes[Result]],
    inputs: Sequence[Input],
    device: torch.device,
    min_inputs_per_worker: int,
    resume: Callable[[Input], Result | None] | None = None,
) -> Outcomes[Result]:
    """Apply `function` to `inputs` in this process or, on a CPU, in one forked worker for each core.

    Args:
        function: takes some inputs, and yields their outcomes in any order.
        min_inputs_per_worker: the number of inputs that repays starting a worker.
        resume: returns the result that an earlier run left for an input, or None.
    """

    def process_indices(indices: Sequence[int]) -> Outcomes[Result]:
        for batch in batched(indices, _RESUME_BATCH_SIZE if resume else max(1, len(indices))):
            pending = []
            for index in batch:
                try:
                    outcome = resume(inputs[index]) if resume else None
                except InputError as error:
                    outcome = error  # type: ignore[assignment]
                if outcome is None:
                    pending.append(index)
                else:
                    yield index, outcome
            for position, result in function([inputs[index] for index in pending]) if pending else ():
                yield pending[position], result

    indices = range(len(inputs))
    worker_count = min(len(inputs) // min_inputs_per_worker, torch.get_num_threads(), get_core_count())
    if device.type != "cpu" or worker_count < 2 or not can_fork():
        yield from process_indices(indices)
    else:
        yield from process_indices(
            indices[:1]
        )  # the workers inherit what this loads, such as the face detector
        yield from iter_in_forked_workers(process_indices, indices[1:], worker_count)


def map_inputs[Input, Result](
    function: Callable[..., Outcomes[Result]],
    inputs: Sequence[Input],
    min_inputs_per_worker: int,
    resume: Callable[[Input], Result | None] | None = None,
    device: torch.device | str | None = None,
    devices: int = 1,
    num_nodes: int = 1,
    progress: Progress | None = None,
) -> list[Result | InputError]:
    """Run `iter_outcomes` on every rank, with `function(inputs, device=...)`. One outcome for each input."""
    process_shard = partial(_collect_outcomes, function, min_inputs_per_worker, resume)
    return list(chain.from_iterable(map_shards(process_shard, inputs, device, devices, num_nodes, progress)))


def _collect_outcomes[Input, Result](
    function: Callable[..., Outcomes[Result]],
    min_inputs_per_worker: int,
    resume: Callable[[Input], Result | None] | None,
    inputs: Sequence[Input],
    device: torch.device,
    progress: Progress,
) -> list[Result | InputError]:
    outcomes = {}
    on_device = partial(function, device=device)
    for index, outcome in iter_outcomes(on_device, inputs, device, min_inputs_per_worker, resume):
        outcomes[index] = outcome
        progress(len(outcomes), len(inputs))
    return [outcomes[index] for index in range(len(inputs))]
