"""Read ahead in threads while the previous item is scored."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def prefetch_items[A, B](read: Callable[[A], B], keys: Iterable[A], depth: int) -> Iterator[B]:
    """Yield `map(read, keys)`, with up to `depth` reads running concurrently."""
    with ThreadPoolExecutor(depth) as pool:
        futures = (pool.submit(read, key) for key in keys)
        pending = deque(itertools.islice(futures, depth))
        while pending:
            pending.extend(itertools.islice(futures, 1))
            yield pending.popleft().result()
