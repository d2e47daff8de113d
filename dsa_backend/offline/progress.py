"""A progress bar on standard error."""

from rich import progress
from rich.console import Console


def progress_bar(label: str, visible: bool) -> progress.Progress:
    """Its task's description follows the count."""
    return progress.Progress(
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
        disable=not visible,
    )
