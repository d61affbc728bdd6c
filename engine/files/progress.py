"""News of a slow first start."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import structlog

from engine.files.defects import one_line


def announce(news: str) -> None:
    structlog.get_logger().info("notice", message=one_line(news))


@contextmanager
def progress_bar(total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each count of bytes done. The bar is drawn only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task("", total=total_bytes))
