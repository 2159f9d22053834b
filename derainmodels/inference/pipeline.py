"""Overlaps decoding and encoding with inference, with a bounded number of items in flight."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_items[T](items: Iterable[T]) -> Generator[T, None, None]:
    """Yield `items`, none of which is None, while a thread produces the next one."""
    iterator = iter(items)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(lambda: next(iterator, None))
        while (item := future.result()) is not None:
            future = executor.submit(lambda: next(iterator, None))
            yield item


def consume_in_background[T](items: Iterable[T], consume: Callable[[T], None]) -> None:
    """Call `consume` on a thread for each item, while the caller's thread produces the next."""
    with ThreadPoolExecutor(1) as executor:
        future: Future[None] | None = None
        for item in items:
            if future:
                future.result()
            future = executor.submit(consume, item)
        if future:
            future.result()


def pair_with_results[T, Input, Output](
    items: Iterable[T],
    get_input: Callable[[T], Input],
    transform: Callable[[Iterator[Input]], Iterable[Output]],
) -> Iterator[tuple[T, Output]]:
    """Pair each item with its output from `transform`, which may read ahead."""
    # itertools.tee would hold dozens of frames, because it frees them in blocks.
    pending: deque[T] = deque()

    def read_inputs() -> Iterator[Input]:
        for item in items:
            pending.append(item)
            yield get_input(item)

    for output in transform(read_inputs()):
        yield pending.popleft(), output
