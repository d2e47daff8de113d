"""Prompts in, completions out: the part of generation that is the same on every engine."""

import contextlib
import importlib.util
import logging
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TextIO

from dsa_backend.offline import lora
from dsa_backend.offline.engine import Engine, Request, Sampling
from dsa_backend.offline.errors import InputError
from dsa_backend.offline.job import Job
from dsa_backend.offline.options import check, one_of
from dsa_backend.offline.prompts import as_prompts, read_prompts
from dsa_backend.offline.results import Results, open_results
from dsa_backend.offline.samples import Sample
from dsa_backend.offline.settings import Settings, describe

EngineName = Literal["auto", "vllm", "embedded"]
ENGINES = ("auto", "vllm", "embedded")
# Trained by serving_examples/pass_key.
DEFAULT_MODEL = Path(__file__).with_name("pass_key_model")

logger = logging.getLogger(__name__)


def choose_engine(asked: str) -> tuple[EngineName, str]:
    """Return the engine that will run, and why."""
    check("engine", asked, one_of(*ENGINES))
    if asked == "embedded":
        return "embedded", "it was asked for"
    has_vllm = importlib.util.find_spec("vllm") is not None
    if asked == "vllm":
        if not has_vllm:
            raise InputError("vLLM is not installed; install dsa-backend[vllm]")
        return "vllm", "it was asked for"
    import torch

    # Unlike is_available, device_count leaves CUDA uninitialised in this process.
    if torch.cuda.device_count() == 0:
        return "embedded", "there is no GPU"
    if not has_vllm:
        return "embedded", "vLLM is not installed"
    return "vllm", "there is a GPU and vLLM is installed"


def engine_class(name: EngineName) -> type[Engine]:
    """Importing an `Engine` takes seconds, so only the one that is needed is imported."""
    if name == "vllm":
        from dsa_backend.offline.vllm_engine import VllmEngine

        return VllmEngine
    from dsa_backend.offline.embedded.engine import EmbeddedEngine

    return EmbeddedEngine


def locate_model(model: str | Path | None) -> str:
    """Return a folder that holds a checkpoint, or what may be a Hugging Face id."""
    path = Path(DEFAULT_MODEL if model is None else model).expanduser()
    if (path / "config.json").is_file() or lora.is_adapter(path):
        return str(path)
    if path.exists():
        raise InputError(f"{path} is not a checkpoint folder: it has no config.json")
    if not isinstance(model, str) or model.startswith(("/", ".", "~")):
        raise InputError(f"the model folder {path} does not exist")
    return model


class Generator(contextlib.AbstractContextManager["Generator"]):
    """Generates with one model, which is loaded on first use and kept until `close`.

    Args:
        model: a checkpoint, a LoRA folder or a Hugging Face id. None is the bundled model.
        engine: "auto" is vLLM where it is installed and there is a GPU, else the embedded runner.
        options: vLLM's engine arguments. The embedded runner takes a few, and refuses the rest.
    """

    def __init__(
        self, model: str | Path | None = None, *, engine: EngineName = "auto", **options: Any
    ) -> None:
        self._model = model
        self._options = options
        self._asked_engine = engine
        self._engine: Engine | None = None
        self._identity: Settings = {}

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model and its cache."""
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()

    def generate(
        self,
        prompts: Path | Iterable[str | dict[str, Any]],
        sampling: Sampling | dict[str, Any] | None = None,
        *,
        output: str | Path | TextIO | None = None,
        progress: bool = True,
        prompt_format: str | None = None,
    ) -> list[Any]:
        """Return, in order, `n` `Completion`s for a prompt and one `BatchResult` for a batch line.

        Args:
            prompts: a prompt file, or strings and dictionaries like its JSON lines.
            sampling: for what a line does not set itself. A dictionary of some of its fields
                leaves a batch line the checkpoint's defaults for the others.
            output: receives a JSON line as each request finishes. A file that holds results for
                these prompts, from this model and these options, is continued.
            progress: whether to draw a progress bar on standard error.
            prompt_format: "text", "json", "csv" or "tsv", where the file's name does not say.

        Raises:
            InputError: before anything is generated, naming each prompt that cannot be used.
        """
        checked = (
            read_prompts(prompts, prompt_format)
            if isinstance(prompts, Path)
            else as_prompts(prompts)
        )
        defaults = vars(sampling) if isinstance(sampling, Sampling) else sampling or {}
        # A loaded model stays what it was, whatever has been saved to its folder since.
        if self._engine is None:
            model, engine = locate_model(self._model), choose_engine(self._asked_engine)[0]
            self._identity = describe(model, str(self._model or "bundled"), engine, self._options)
        job = Job(checked, defaults, self._identity, self._options.get("served_model_name"))
        with open_results(output, checked, job.settings) as results:
            if done := len(results.finished):
                logger.info("%s already has %d of %d results", output, done, len(job.keys))
            if done < len(job.keys):
                if samples := job.prepare(self._open_engine(), results):
                    self._run(job, samples, results, progress)
                job.add_errors(results)
        return [results.finished[key] for key in job.keys]

    def _run(self, job: Job, samples: list[Sample], results: Results, visible: bool) -> None:
        from dsa_backend.offline.progress import progress_bar

        engine = self._open_engine()
        requests = [Request(n, s.prompt_ids, s.seed) for n, s in enumerate(samples)]
        bar, tokens, started = progress_bar("Generating", visible), 0, time.perf_counter()
        task = bar.add_task("", total=len(job.keys), completed=len(results.finished))
        with bar, contextlib.closing(engine.run(requests, [s.sampling for s in samples])) as steps:
            for updates in steps:
                for update in updates:
                    samples[update.id].add(update)
                    if update.finish_reason is not None:
                        job.finish(samples[update.id], results)
                tokens += sum(len(update.token_ids) for update in updates)
                rate = f"{tokens / (time.perf_counter() - started):,.1f} tokens/s"
                bar.update(
                    task, completed=len(results.finished) + len(job.errors), description=rate
                )
        seconds = time.perf_counter() - started
        logger.info(
            "Generated %d tokens for %d samples in %.1f s: %.1f tokens/s",
            *(tokens, len(requests), seconds, tokens / seconds),
        )

    def _open_engine(self) -> Engine:
        if self._engine is None:
            name, reason = choose_engine(self._asked_engine)
            logger.info("Engine: %s, because %s", name, reason)
            if self._model is None:
                logger.warning(
                    "No model was given, so this is the bundled tiny DeepSeek-V3.2. It only "
                    "recalls pass keys, from prompts like those in serving_examples/prompts.txt"
                )
            self._engine = engine_class(name)(locate_model(self._model), self._options)
        return self._engine
