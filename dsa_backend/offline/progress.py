"""A progress bar with the generation rate, on standard error."""

import time

from rich import progress
from rich.console import Console


class Progress:
    """Counts finished requests and new tokens while the `with` block runs."""

    def __init__(self, total: int, finished: int, *, visible: bool) -> None:
        self.tokens = 0
        self._started = time.perf_counter()
        self._bar = progress.Progress(
            progress.TextColumn("Generating"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[rate]:,.1f} tokens/s"),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            redirect_stdout=False,
            disable=not visible,
        )
        self._task = self._bar.add_task("", total=total, completed=finished, rate=0.0)

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.stop()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def advance(self, finished: int, tokens: int) -> None:
        self.tokens += tokens
        self._bar.update(self._task, completed=finished, rate=self.tokens / self.seconds)
