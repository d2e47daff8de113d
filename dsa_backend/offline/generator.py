"""Prompts in, completions out: the part of generation that is the same on every engine."""

import contextlib
import hashlib
import importlib.util
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TextIO

from dsa_backend.offline.engine import Engine, Request, Sampling
from dsa_backend.offline.errors import InputError, raise_if_any
from dsa_backend.offline.prompts import Content, Prompt, as_prompts, read_prompts
from dsa_backend.offline.results import Completion, Results, open_results

EngineName = Literal["auto", "vllm", "embedded"]
ENGINES = ("auto", "vllm", "embedded")
# Trained by serving_examples/pass_key.
DEFAULT_MODEL = Path(__file__).with_name("pass_key_model")

logger = logging.getLogger(__name__)


def choose_engine(asked: str) -> tuple[EngineName, str]:
    """Return the engine that will run, and why."""
    if asked not in ENGINES:
        raise InputError(f"engine must be one of {', '.join(ENGINES)}, not {asked!r}")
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


class Generator:
    """Generates with one model, which is loaded on first use and kept until `close`.

    Args:
        model: a checkpoint folder or Hugging Face id. None is the bundled pass-key model.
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
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> "Generator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model and its cache."""
        self._engine = None
        self._resources.close()

    def generate(
        self,
        prompts: Path | Iterable[str | dict[str, Any]],
        sampling: Sampling | None = None,
        *,
        output: str | Path | TextIO | None = None,
        progress: bool = True,
    ) -> list[Completion]:
        """Return a completion for each prompt, in the prompts' order.

        Args:
            prompts: a prompt file, or strings and dictionaries like its JSON lines.
            output: receives a JSON line as each request finishes. A file that holds results for
                these prompts is continued.
            progress: whether to draw a progress bar on standard error.

        Raises:
            InputError: before anything is generated, naming each prompt that cannot be used.
        """
        checked = read_prompts(prompts) if isinstance(prompts, Path) else as_prompts(prompts)
        with open_results(output, checked) as results:
            if done := len(results.finished):
                logger.info("%s already has %d of %d results", output, done, len(checked))
            if done < len(checked):
                self._complete(checked, sampling or Sampling(), results, progress)
        return [results.finished[index] for index in range(len(checked))]

    def _complete(
        self, prompts: Sequence[Prompt], sampling: Sampling, results: Results, visible: bool
    ) -> None:
        from dsa_backend.offline.progress import Progress

        engine = self._open_engine()
        pending = [index for index in range(len(prompts)) if index not in results.finished]
        requests = _prepare_requests(engine, prompts, pending, sampling.seed)
        engine.start()
        # A cache smaller than the model's context lowers the limit.
        raise_if_any(_length_problems(engine, prompts, requests))

        generated: defaultdict[int, list[int]] = defaultdict(list)
        with (
            Progress(len(prompts), len(results.finished), visible=visible) as progress,
            contextlib.closing(engine.run(requests, sampling)) as steps,
        ):
            for updates in steps:
                for index, new_ids, reason in updates:
                    generated[index] += new_ids
                    if reason is not None:
                        ids = generated.pop(index)
                        text = _decode(engine.tokenizer, ids)
                        results.add(Completion(index, prompts[index].content, text, ids, reason))
                progress.advance(
                    requests=sum(update.finish_reason is not None for update in updates),
                    tokens=sum(len(update.token_ids) for update in updates),
                )
        seconds = progress.seconds
        logger.info(
            "Generated %d tokens for %d prompts in %.1f s: %.1f tokens/s",
            *(progress.tokens, len(requests), seconds, progress.tokens / seconds),
        )

    def _open_engine(self) -> Engine:
        if self._engine is None:
            name, reason = choose_engine(self._asked_engine)
            logger.info("Engine: %s, because %s", name, reason)
            model = self._locate_model()
            if name == "vllm":
                from dsa_backend.offline.vllm_engine import VllmEngine

                self._engine = VllmEngine(model, self._options)
            else:
                from dsa_backend.offline.embedded.engine import EmbeddedEngine

                self._engine = EmbeddedEngine(model, self._options)
            self._resources.callback(self._engine.close)
        return self._engine

    def _locate_model(self) -> str:
        if self._model is None:
            logger.warning(
                "No model was given, so this is the bundled tiny DeepSeek-V3.2. It only recalls "
                "pass keys, from prompts like those in serving_examples/prompts.txt"
            )
            return str(DEFAULT_MODEL)
        path = Path(self._model).expanduser()
        if (path / "config.json").is_file():
            return str(path)
        if path.exists():
            raise InputError(f"{path} is not a checkpoint folder: it has no config.json")
        if isinstance(self._model, Path) or self._model.startswith(("/", ".", "~")):
            raise InputError(f"the model folder {path} does not exist")
        return self._model


def _prepare_requests(
    engine: Engine, prompts: Sequence[Prompt], pending: Sequence[int], seed: int
) -> list[Request]:
    requests, problems = [], []
    for index in pending:
        try:
            token_ids = _encode(engine, prompts[index].content)
        except InputError as error:
            problems.append(f"{prompts[index].origin}: {error}")
        else:
            requests.append(Request(index, token_ids, _request_seed(seed, index)))
    raise_if_any(problems + _length_problems(engine, prompts, requests))
    return requests


def _length_problems(
    engine: Engine, prompts: Sequence[Prompt], requests: Sequence[Request]
) -> list[str]:
    return [
        f"{prompts[request.id].origin}: the prompt has {len(request.token_ids)} tokens, but the "
        f"model and its cache allow {engine.max_length}, including at least one new token"
        for request in requests
        if len(request.token_ids) >= engine.max_length
    ]


def _request_seed(seed: int, index: int) -> int:
    """A stream of its own makes a sample independent of batching and of interruptions."""
    return int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:7])


def _encode(engine: Engine, content: Content) -> list[int]:
    token_ids: list[Any]
    if isinstance(content, list) and isinstance(content[0], int):
        token_ids = content
    elif engine.tokenizer is None:
        raise InputError("with skip_tokenizer_init, only prompt_token_ids can be used")
    elif isinstance(content, str):
        token_ids = engine.tokenizer.encode(content)
    else:
        try:
            text = engine.tokenizer.apply_chat_template(
                content, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # a template is the checkpoint's code, and may raise anything
            raise InputError(f"cannot apply the model's chat template: {error}") from error
        token_ids = engine.tokenizer.encode(text, add_special_tokens=False)
    if not token_ids:
        raise InputError("the model's tokenizer turns this prompt into no tokens")
    for extreme in (min(token_ids), max(token_ids)):
        if not 0 <= extreme < engine.vocab_size:
            raise InputError(f"token id {extreme} is outside [0, {engine.vocab_size})")
    return token_ids


def _decode(tokenizer: Any, token_ids: list[int]) -> str:
    return "" if tokenizer is None else tokenizer.decode(token_ids, skip_special_tokens=True)
