"""The package's logger, and progress bars on stderr, which follow its level."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from calmos_cache.common.errors import escape_control_characters

log = logging.getLogger("calmos_cache")

ProgressCallback = Callable[[float], None]

_LOG_INTERVAL_SECONDS = 30


@contextmanager
def track_progress(title: str, total: float) -> Iterator[ProgressCallback]:
    """Yield a callback that advances a progress bar, or logs periodically if stderr is not a terminal."""
    console = Console(stderr=True)
    if not (console.is_terminal and log.isEnabledFor(logging.INFO)):
        yield _create_log_reporter(title, total)
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns, TimeRemainingColumn(), console=console, transient=True, refresh_per_second=2,
        speed_estimate_period=600, redirect_stdout=False,
    ) as bar:  # fmt: skip
        task = bar.add_task(escape_control_characters(title), total=total)
        yield lambda amount: bar.advance(task, amount)


def map_in_threads[Item, Result](
    title: str, function: Callable[[Item], Result], items: Sequence[Item], thread_count: int, sizes: Sequence[int] = ()
) -> list[Result]:
    """Progress is weighted by `sizes`, if given. An error or Ctrl-C cancels the items that have not started."""
    sizes = sizes or [1] * len(items)
    pool = ThreadPoolExecutor(thread_count)
    try:
        with track_progress(title, sum(sizes)) as report_progress:
            futures = {pool.submit(function, item): size for item, size in zip(items, sizes, strict=True)}
            for future in as_completed(futures):
                future.result()
                report_progress(futures[future])
    finally:
        pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]


def scale_progress(report_progress: ProgressCallback, subtask_count: float) -> ProgressCallback:
    """Return the callback for one of `subtask_count` equal subtasks, each of which reports the full total."""
    return lambda amount: report_progress(amount / subtask_count)


def _create_log_reporter(title: str, total: float) -> ProgressCallback:
    start_time = last_log_time = time.monotonic()
    completed = 0.0

    def report_progress(amount: float) -> None:
        nonlocal completed, last_log_time
        completed += amount
        now = time.monotonic()
        if completed and now - last_log_time >= _LOG_INTERVAL_SECONDS:
            last_log_time = now
            remaining = timedelta(seconds=round((now - start_time) * max(total - completed, 0) / completed))
            log.info("%s: %.0f%%, %s remaining", title, 100 * completed / total, remaining)

    return report_progress
