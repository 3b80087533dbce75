"""Runs calls to the store beside the engine, and joins those that wait into one."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """So a slow store gets fewer and larger calls, and its queue does not grow for that."""

    def __init__(
        self, work: Callable[[list[Item]], Sequence[Result]], most: int, threads: int = 1
    ) -> None:
        """`work` takes items in order, up to a weight of `most`, and gives a result for each."""
        self._work = work
        self._most = most
        self._waiting: deque[tuple[Item, int, Future[Result]]] = deque()
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(threads, "kv-pool")

    def __len__(self) -> int:
        return len(self._waiting)

    def submit(self, item: Item, weight: int) -> Future[Result]:
        future: Future[Result] = Future()
        self._waiting.append((item, weight, future))
        self._threads.submit(self._run)
        return future

    def close(self) -> None:
        """Waits for all that was submitted."""
        self._threads.shutdown()

    def _run(self) -> None:
        items: list[Item] = []
        futures = []
        room = self._most
        with self._lock:
            while self._waiting and (not items or self._waiting[0][1] <= room):
                item, weight, future = self._waiting.popleft()
                items.append(item)
                futures.append(future)
                room -= weight
        try:
            results = self._work(items) if items else []
        except Exception as error:
            for future in futures:
                future.set_exception(error)
        else:
            for future, result in zip(futures, results, strict=True):
                future.set_result(result)
