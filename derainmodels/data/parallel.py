"""A thread pool for per-image work at start-up."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from tqdm import tqdm

_MAX_THREADS = 8  # More would only contend for the interpreter lock.


def map_in_threads[T, R](
    function: Callable[[T], R], items: Sequence[T], description: str
) -> list[R]:
    """`function` of each item, in order, with a progress bar if it takes long."""
    torch_thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
    torch.set_num_threads(1)
    try:
        results = pool.map(function, items)
        return list(tqdm(results, description, len(items), delay=3, disable=None))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_thread_count)
