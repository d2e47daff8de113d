"""Where a conversion keeps its work: `OUTPUT.partial`, until the finished model takes its name."""

import contextlib
import io
import logging
import os
import pickle
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import torch

from dsa_backend.offline.errors import InputError, naming

logger = logging.getLogger(__name__)


class Workspace:
    """Every rank reads the checkpoint. Only the first calls the other methods."""

    def __init__(self, output: Path, inputs: list[Path]) -> None:
        self.output = output.resolve()
        if self.output.exists() and (not self.output.is_dir() or any(self.output.iterdir())):
            raise InputError(f"{output} exists already; name a new folder, or remove it")
        if os.path.ismount(self.output) or self.output == Path.cwd():
            raise InputError(f"{output} cannot be replaced; name a new folder inside it")
        self.folder = self.output.with_name(f"{self.output.name}.partial")
        for path in inputs:
            if self.output.is_relative_to(path.resolve()):
                raise InputError(f"the output {output} must lie outside {path}, which is only read")
        self._checkpoint, self._unfinished = self.folder / "checkpoint.pt", self.folder / "writing"
        self._model, self._lock = self.folder / "model", self.folder / "lock"
        if self.folder.exists() and not (self._lock.exists() or self._checkpoint.exists()):
            raise InputError(f"{self.folder} is in the way: a conversion keeps its work there")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other conversions out, and at the end remove whatever cannot be resumed."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self._lock)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another conversion is writing {self.output}") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.folder}: {error.strerror}") from error
        try:
            yield
        finally:
            shutil.rmtree(self._model, ignore_errors=True)
            self._unfinished.unlink(missing_ok=True)
            if self._checkpoint.exists():
                logger.info("The work so far is in %s, from which it can resume", self.folder)
            else:
                shutil.rmtree(self.folder, ignore_errors=True)
            lock.release()

    def load(self, settings: dict[str, Any]) -> dict[str, Any] | None:
        """Return what an interrupted conversion with these settings saved, if there was one."""
        if not self._checkpoint.exists():
            return None
        advice = f"remove {self.folder} to start afresh"
        try:
            saved = torch.load(self._checkpoint, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise InputError(f"{self._checkpoint} cannot be read ({error}); {advice}") from error
        if changes := [
            f"{name} was {saved['settings'].get(name)} and is now {value}"
            for name, value in settings.items()
            if saved["settings"].get(name) != value
        ]:
            raise InputError(f"cannot resume: {', '.join(changes)}. Use the same, or {advice}")
        return saved["state"]

    def save(self, settings: dict[str, Any], state: dict[str, Any]) -> None:
        buffer = io.BytesIO()  # torch would report a full disk as an error of its own
        torch.save({"settings": settings, "state": state}, buffer)
        with naming(self._unfinished):
            self._unfinished.write_bytes(buffer.getbuffer())
            _flush(self._unfinished)
        self._unfinished.replace(self._checkpoint)

    @contextlib.contextmanager
    def publishing(self) -> Iterator[Path]:
        """Yield an empty folder, which becomes the output if the block finishes."""
        shutil.rmtree(self._model, ignore_errors=True)
        self._model.mkdir()
        with naming(self._model):
            yield self._model
        for path in self._model.rglob("*"):
            _flush(path)
        self._model.rename(self.output)
        self._checkpoint.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    """Or a power cut after the rename could leave an empty file under the final name."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
