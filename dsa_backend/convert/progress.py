"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import logging
import time
from collections.abc import Callable, Iterator

from rich.console import Console

from dsa_backend.convert import ranks
from dsa_backend.offline.progress import progress_bar

_LOG_SECONDS = 30

logger = logging.getLogger(__name__)


def track(
    items: range, label: str, *, visible: bool, note: Callable[[], str] = str
) -> Iterator[int]:
    """Yield the items, and show how many are done, with the latest `note()`."""
    visible = visible and ranks.state().is_main_process
    drawn = visible and Console(stderr=True).is_terminal
    logged = time.monotonic()
    with progress_bar(label, drawn) as bar:
        task = bar.add_task("", total=items.stop, completed=items.start)
        for item in items:
            yield item
            done = min(item + items.step, items.stop)
            bar.update(task, completed=done, description=note())
            is_due = done == items.stop or time.monotonic() - logged > _LOG_SECONDS
            if visible and not drawn and is_due:
                logger.info("%s: %d of %d %s", label, done, items.stop, note())
                logged = time.monotonic()
