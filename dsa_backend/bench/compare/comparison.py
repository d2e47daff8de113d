"""Runs the baseline and then our backend, each in a process of its own, and judges the outcome."""

import logging
import math
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from dsa_backend import models
from dsa_backend.bench.compare.agreement import agreements
from dsa_backend.bench.compare.measurement import Measurement, Scorer, Tokens, measure
from dsa_backend.bench.compare.report import Report
from dsa_backend.offline.encoding import encode_prompts
from dsa_backend.offline.errors import InputError, raise_if_any
from dsa_backend.offline.prompts import Prompt

logger = logging.getLogger(__name__)


class Side(NamedTuple):
    name: str
    scorer: Any  # a class of `Scorer`
    model: str
    options: dict[str, Any]


def compare(
    model: str, prompts: list[Prompt], engine: str, options: dict[str, Any], max_tokens: int
) -> Report:
    ours, baseline = _sides(model, engine, options)
    # This loads no weights, so a bad prompt or model is refused before the baseline starts.
    scorer: Scorer = ours.scorer(model, ours.options)
    dense_context = _dense_context(scorer.config)
    encoded = dict(zip((p.origin for p in prompts), encode_prompts(scorer, prompts), strict=True))
    raise_if_any([f"{o}: one token is too few" for o, ids in encoded.items() if len(ids) < 2])
    # Just beyond top-k, any selection keeps nearly all keys.
    needed_context = 2 * (dense_context or 0)
    if max(map(len, encoded.values())) < needed_context:
        logger.warning("Testing the selection takes a prompt of %d tokens", needed_context)

    family = models.find_family(scorer.config.model_type)
    is_converted = family is not None and family.converted_from is not None
    is_rounded = False
    if engine == "embedded" and not is_converted:
        # transformers has no FP8 cache, so by default we use none either.
        ours = ours._replace(options={"fp8_indexer": False} | options)
        is_rounded = ours.options["fp8_indexer"] or "fp8" in options.get("kv_cache_dtype", "")
    with tempfile.TemporaryDirectory(prefix="dsa-dense-") as folder:
        if family is not None and is_converted:
            from dsa_backend.bench.compare.original import link_original

            link_original(_local_folder(model, options), family, Path(folder))
            baseline = baseline._replace(
                name=f"the dense original on {baseline.name}", model=folder
            )
        theirs = _measure_apart(baseline, encoded, None, max_tokens)
    mine = _measure_apart(ours, encoded, theirs.texts, max_tokens)

    rows = agreements(mine, theirs, dense_context or math.inf)
    longest = max(map(len, theirs.texts))
    if not all(math.isfinite(row.mean_difference) for row in rows):
        verdict = "differs"
    elif is_converted or is_rounded:
        verdict = "unjudged"
    elif any(row.exceeds_limit for row in rows):
        verdict = "differs"
    else:
        verdict = "agrees" if longest >= needed_context else "agrees_untested"
    return Report(
        model=model,
        engine=ours.name,
        baseline=baseline.name,
        prompts=len(prompts),
        longest_context=longest,
        dense_context=dense_context,
        agreement=rows,
        speed=mine.speed,
        baseline_speed=theirs.speed,
        verdict=verdict,
    )


def _sides(model: str, engine: str, options: dict[str, Any]) -> tuple[Side, Side]:
    if engine == "embedded":
        from dsa_backend.bench.compare.torch_scorers import EmbeddedScorer, TransformersScorer

        return (
            Side("the embedded runner", EmbeddedScorer, model, options),
            Side("transformers", TransformersScorer, model, options),
        )
    from dsa_backend.bench.compare.vllm_scorer import VllmScorer

    config = options.get("attention_config")
    if config is not None and (config.backend or config.backend_per_kind):
        raise InputError("name stock vLLM's backend with --attention-backend, not its config")
    # Options copied from `vllm serve` name our backend, which must not be compared with itself.
    stock = options.get("attention_backend")
    stock = None if str(getattr(stock, "name", stock)).upper() == "DSA" else stock
    return (
        Side("vLLM with DSA", VllmScorer, model, options | {"attention_backend": "DSA"}),
        Side("stock vLLM", VllmScorer, model, options | {"attention_backend": stock}),
    )


def _dense_context(config: Any) -> int | None:
    """The longest context of which every indexer selects everything."""
    try:
        layers = models.describe(config)
    except ValueError as error:
        raise InputError(str(error)) from error
    reaches = [layer.indexer.top_k * (layer.compression or 1) for layer in layers if layer.indexer]
    return min(reaches, default=None)


def _local_folder(model: str, options: dict[str, Any]) -> Path:
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return Path(model)
    revision, token = options.get("revision"), options.get("hf_token")
    return Path(snapshot_download(model, revision=revision, token=token))


def _measure_apart(side: Side, *work: Any) -> Measurement:
    """Only the end of a process gives all of a GPU's memory back."""
    logger.info("Starting %s", side.name)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_show_log) as pool:
        return pool.submit(_measure, side, *work).result()


def _show_log() -> None:
    package = logging.getLogger("dsa_backend")
    package.addHandler(logging.StreamHandler())
    package.setLevel(logging.INFO)


def _measure(
    side: Side, prompts: dict[str, Tokens], texts: list[Tokens] | None, max_tokens: int
) -> Measurement:
    scorer: Scorer = side.scorer(side.model, side.options)
    try:
        return measure(scorer, prompts, texts, max_tokens)
    finally:
        try:
            scorer.close()
        except Exception as error:  # the measurement is worth more than a clean end
            logger.warning("%s did not shut down cleanly: %r", side.name, error)
