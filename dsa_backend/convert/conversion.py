"""A whole conversion: check, read, train, evaluate, write."""

import contextlib
import hashlib
import json
import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from dsa_backend.convert import folder, ranks
from dsa_backend.convert.corpus import Corpus, build_corpus
from dsa_backend.convert.evaluation import measure
from dsa_backend.convert.options import Options, choose_length
from dsa_backend.convert.report import Report
from dsa_backend.convert.source import Source, load_model, open_source
from dsa_backend.convert.texts import Texts
from dsa_backend.convert.training import Training
from dsa_backend.convert.workspace import Workspace
from dsa_backend.offline.errors import InputError

_SEQUENCES, _LEAST_STEPS = 1000, 250

logger = logging.getLogger(__name__)


def convert(
    model: str | Path, data: Texts, output: str | Path, *, progress: bool = True, **options: Any
) -> Report:
    """Give a dense model indexers, and write it to the new folder `output`.

    The same call resumes after an interruption. Under `accelerate launch` every process calls it.

    Args:
        model: a Llama, Mistral, Qwen2 or Qwen3 causal model: a folder or a Hub id.
        data: the path of a text file, a JSON Lines file with a `text` field or a folder of such
            files; or strings, one a document.
        options: the fields of `Options`.

    Raises:
        InputError: for a model, data, option or output that cannot be used.
    """
    chosen, state = Options(**options), ranks.state()
    inputs = [Path(path) for path in (model, data) if isinstance(path, str | Path)]
    workspace = Workspace(Path(output), [path for path in inputs if path.is_dir()])
    source = open_source(str(model), chosen.top_k, chosen.share)
    length = choose_length(chosen.length, source.config)
    steps = chosen.steps or max(_SEQUENCES // state.num_processes, _LEAST_STEPS)
    chosen = replace(chosen, length=length, steps=steps)
    state.wait_for_everyone()  # all have looked at the output before the first claims it
    with workspace.claimed() if state.is_main_process else contextlib.nullcontext():
        corpus = build_corpus(data, source.tokenizer, length, steps * state.num_processes)
        if max(corpus.training.max(), corpus.held_out.max()) >= source.config.vocab_size:
            raise InputError(f"the tokenizer of {model} gives ids outside the model's vocabulary")
        weights = source.fetch_weights()
        loaded = load_model(weights, state.device)
        settings = _settings(source, loaded, corpus, chosen)
        source.add_indexers(loaded)
        losses, seconds = _train(loaded, corpus, chosen, workspace, settings, progress)
        measured = (corpus.held_out, [chosen.top_k], chosen.needles)
        held_out = measure(loaded, source.tokenizer, *measured, progress=progress)
        report = Report(chosen, held_out, seconds, losses)
        if state.is_main_process:
            with workspace.publishing() as target:
                folder.write_model(target, weights, source.fields, _indexer_weights(loaded))
                # This records its class, which transformers would else take from the model type.
                source.tokenizer.save_pretrained(target)
                report.write(target)
    state.wait_for_everyone()
    return report


def _train(
    model: Any,
    corpus: Corpus,
    options: Options,
    workspace: Workspace,
    settings: dict[str, Any],
    progress: bool,
) -> tuple[list[float], float]:
    state, saved = ranks.state(), workspace.load(settings)
    found = ranks.total(torch.tensor(int(saved is not None), device=state.device)).item()
    if found not in (0, state.num_processes):
        raise InputError(f"only some processes see {workspace.folder}; use a shared file system")
    training = Training(model.model, corpus, options)
    if saved is not None:
        training.resume(saved)
    if state.is_main_process:
        logger.info(
            "%s on %s tokens of text, on %s",
            f"Resuming after step {len(training.losses)}" if saved else "Training",
            f"{len(corpus.training):,}",
            state.device,
        )

    def save(latest: dict[str, Any]) -> None:
        if state.is_main_process:
            workspace.save(settings, latest)

    training.run(save, progress=progress)
    return training.losses, training.seconds


def _settings(source: Source, model: Any, corpus: Corpus, options: Options) -> dict[str, Any]:
    """All that must be the same for a conversion to resume."""
    # Sums of integers are exact on every device.
    sums = [int(x.bfloat16().view(torch.int16).sum()) for x in model.parameters()]
    identity = json.dumps([source.config.rope_parameters, sums], sort_keys=True)
    return {name: value for name, value in asdict(options).items() if name != "needles"} | {
        "the number of processes": ranks.state().num_processes,
        "the model's checksum": hashlib.sha256(identity.encode()).hexdigest()[:16],
        "the text's checksum": corpus.digest(),
    }


def _indexer_weights(model: Any) -> dict[str, torch.Tensor]:
    named = model.named_parameters()
    return {name: x.detach().to("cpu", torch.bfloat16) for name, x in named if ".indexer." in name}
