"""Threads within one process: one for each stage of the work, and few inside each op."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager

import torch

_STAGE_THREAD_FRACTION = 1 / 4  # of torch's threads; decoding and the other stages need the rest


@contextmanager
def use_op_threads(thread_count: int) -> Iterator[None]:
    """Run torch's ops on `thread_count` threads inside this block."""
    previous_count = torch.get_num_threads()
    if thread_count == previous_count:
        yield
        return
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def limit_op_threads(unless: bool = False) -> AbstractContextManager[None]:
    """Use fewer threads for a run of small ops, `unless` the ops are known to be large.

    torch's threads spin at the end of each op until the slowest is done. With one on every core, any other
    busy thread stalls them all.
    """
    fraction = 1 if unless else _STAGE_THREAD_FRACTION
    return use_op_threads(max(1, int(torch.get_num_threads() * fraction)))


def prefetch_in_thread[Item](items: Iterator[Item]) -> Generator[Item, None, None]:
    """Iterate over `items`, none of which is None, while a thread computes the next one."""
    item = next(items, None)
    op_thread_count = torch.get_num_threads()
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(op_thread_count,)) as pool:
        while item is not None:
            next_item = pool.submit(next, items, None)
            yield item
            item = next_item.result()
