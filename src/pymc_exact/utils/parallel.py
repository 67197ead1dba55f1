"""Running fixed pieces of work on all cores, with a progress bar when it takes long.

Work is cut into pieces by size alone and BLAS is held to one thread, so that results
do not depend on the number of cores.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache

import numpy as np
import scipy.linalg  # noqa: F401  (loads SciPy's BLAS before the libraries are listed)
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from threadpoolctl import ThreadpoolController

from pymc_exact.errors import UnsupportedModelError

_QUIET_SECONDS = 2.0
_WORTH_THREADS = 8e6  # nanoseconds of work, past which it is split between two batches


class _Bar:
    """A progress bar that appears only once the job has run for a while."""

    def __init__(self, label: str, stack: ExitStack) -> None:
        self.label, self.stack, self.start = label, stack, time.monotonic()
        self.progress: Progress | None = None
        self.end = -np.inf

    def show(self, done: int, total: int | None) -> None:
        if self.progress is None:
            if time.monotonic() - self.start < _QUIET_SECONDS:
                return
            columns = *Progress.get_default_columns()[:3], TimeElapsedColumn()
            bar = Progress(
                *columns, "{task.fields[left]}", console=Console(stderr=True), transient=True
            )
            self.progress = self.stack.enter_context(bar)
            self.task = bar.add_task(self.label, left="")
        left = self.end - time.monotonic()
        text = f"about {left:,.0f} s left" if 1 < left < np.inf else ""
        self.progress.update(self.task, completed=done, total=total, left=text)


_bar: ContextVar[_Bar | None] = ContextVar("bar", default=None)
_in_worker: ContextVar[bool] = ContextVar("in_worker", default=False)
_controller = cache(ThreadpoolController)

# Once it has freed a block this large, glibc keeps smaller ones for reuse. Otherwise it
# hands each temporary back to the system, which doubles the time of array arithmetic.
np.empty(31 * 2**20, np.uint8)


class _OneBlasThread:
    """The limit belongs to the whole process, so it lasts until the last concurrent job ends."""

    def __init__(self) -> None:
        self.lock, self.jobs, self.limit = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.jobs:
                self.limit.enter_context(_controller().limit(limits=1, user_api="blas"))
            self.jobs += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.jobs -= 1
            if not self.jobs:
                self.limit.close()


_one_blas_thread = _OneBlasThread()


@contextmanager
def job(label: str, progressbar: bool = True) -> Iterator[None]:
    """The setting for all numerical work. NaN and overflow are checked by value."""
    with ExitStack() as stack:
        stack.enter_context(_one_blas_thread)
        stack.enter_context(np.errstate(all="ignore"))
        token = _bar.set(_bar.get() or _Bar(label, stack) if progressbar else None)
        stack.callback(_bar.reset, token)
        try:
            yield
        except MemoryError as error:
            raise UnsupportedModelError(
                f"There is not enough memory: {error}. Ask for fewer draws, or for fewer "
                "variables with var_names."
            ) from None


def report(done: int, total: int | None) -> None:
    """Advance the current job's progress bar."""
    if bar := _bar.get():
        bar.show(done, total)


def expect(seconds: float) -> None:
    """Have the current job's progress bar count down from a projected time."""
    if bar := _bar.get():
        bar.end = time.monotonic() + seconds


def pieces(count: int, step: int) -> list[slice]:
    """Cut `range(count)` into slices of at most `step`."""
    step = max(1, step)
    return [slice(at, min(at + step, count)) for at in range(0, count, step)]


def share(count: int, work: float) -> int:
    """The most items for one batch, if each takes about `work` nanoseconds."""
    return -(-count // 2) if count * work > _WORTH_THREADS else count


def cores() -> int:
    """How many threads can run at once."""
    return os.process_cpu_count() or 1


def run[T, R](function: Callable[[T], R], items: Sequence[T], threads: int = 8) -> list[R]:
    """`[function(item) for item in items]`, on a few threads. Ctrl-C drops what is left."""
    results: list[R] = []
    if len(items) < 2 or threads < 2 or _in_worker.get():
        for item in items:
            report(len(results), len(items) if items[1:] else None)
            results.append(function(item))
        return results

    def quietly(item: T) -> R:
        _in_worker.set(True)
        with np.errstate(all="ignore"):
            return function(item)

    pool = ThreadPoolExecutor(min(threads, cores()))
    try:
        for result in pool.map(quietly, items):
            results.append(result)
            report(len(results), len(items))
    finally:
        pool.shutdown(cancel_futures=True)
    return results
