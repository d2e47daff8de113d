"""A progress bar with the generation rate, on standard error."""

from rich import progress
from rich.console import Console


def progress_bar(visible: bool) -> progress.Progress:
    """Its task counts finished requests, and has the field `rate`."""
    return progress.Progress(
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
