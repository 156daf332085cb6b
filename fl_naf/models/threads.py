"""Run several batches at once, each on one thread."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

_MOST_THREADS = 8


@contextmanager
def batch_pool(device: str = "cpu") -> Iterator[ThreadPoolExecutor]:
    """A pool that runs one batch on each of torch's threads.

    Splitting each small operation among the threads instead is several times slower on a busy
    machine.
    """
    threads = torch.get_num_threads()
    workers = min(threads, _MOST_THREADS) if torch.device(device).type == "cpu" else 1
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
