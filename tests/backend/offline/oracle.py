"""transformers' own model as the judge of the embedded runner."""

import contextlib
import inspect
import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from dsa_backend.offline.embedded.cache import Cache
from dsa_backend.offline.embedded.model import PagedModel, page_size
from dsa_backend.offline.small_model import save_model

# The modules that give latents, and index keys and queries, in V3.2's names and then in V4's.
_LATENTS = ("kv_a_layernorm", "kv_norm")
_INDEX_INPUTS = ("indexer.k_norm", "indexer.wq_b", "indexer.kv_norm", "indexer.q_b_proj")
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}


def random_tokens(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(256, (length,), generator=generator).tolist() for length in lengths]


@contextlib.contextmanager
def plain_pytorch(model):
    """With fla-core installed, transformers' KDA would run the kernels that ours does."""
    source = sys.modules[type(model).__module__]
    with pytest.MonkeyPatch.context() as patch:
        for name in ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"):
            if hasattr(source, name):
                function = getattr(source, name)
                if isinstance(function, torch.nn.Module):  # as the package `kernels` wraps it
                    function = inspect.getclosurevars(function.forward).nonlocals["func"]
                function = inspect.unwrap(function)
                assert function.__code__.co_filename == source.__file__
                patch.setattr(source, name, function)
        yield


def transformers_log_probabilities(model, texts):
    """[tokens of all texts, vocabulary], one text at a time and without a cache."""
    inputs = (torch.tensor([text], device=model.device) for text in texts)
    with plain_pytorch(model):
        logits = torch.cat([model(ids, use_cache=False).logits[0] for ids in inputs])
    return logits.float().log_softmax(-1).cpu()


def runner_log_probabilities(model, texts, cache_dtype, *, decoded, step_tokens, **options):
    """The same from the runner, which decodes the last `decoded` tokens of each text.

    The pages start poisoned. They and the state slots are too few for all texts at once, so later
    texts reuse them.
    """
    size, slots = page_size(model.config, None), max(len(texts) - 1, 1)
    pages_needed = [-(-len(text) // size) for text in texts]
    cache = Cache(
        max(sum(pages_needed) - 1, *pages_needed),
        size,
        dtype=cache_dtype,
        device=model.device,
        max_sequences=slots,
        max_step_tokens=step_tokens,
        **options,
    )
    paged = PagedModel(model, cache)
    for pages in cache.paged + cache.fixed:
        pages.view(torch.uint8).fill_(0xFF)

    logits = [[] for _ in texts]
    for number, _, rows in paged.replay(texts, [len(text) - decoded for text in texts]):
        logits[number].append(rows)
    return torch.cat([part for parts in logits for part in parts]).log_softmax(-1).cpu()


def fp8_rounding(model, latents=True):
    """Give transformers' model the rounding noise of FP8 index keys and queries, and latents."""
    return rounding_outputs(model, _INDEX_INPUTS + (_LATENTS if latents else ()))


@contextlib.contextmanager
def rounding_outputs(model, suffixes):
    def to_fp8_and_back(module, inputs, output):
        return output.to(torch.float8_e4m3fn).to(output.dtype)

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(suffixes):
                hooks.enter_context(module.register_forward_hook(to_fp8_and_back))
        yield


def select_the_lowest_scores(model):
    for name, weight in model.named_parameters():
        if name.endswith("weights_proj.weight"):
            weight.neg_()
        elif name.endswith("indexer.proj.weight"):
            weight[-model.config.index_n_heads :].neg_()


def save_in_fp8(model, folder):
    """Write a checkpoint with block scales, as the released ones are, and round `model` alike."""
    weights = load_file(save_model(model, folder) / "model.safetensors")
    generator, rounded = torch.Generator().manual_seed(0), {}
    for name, weight in list(weights.items()):
        is_matrix = "layers." in name and name.endswith(".weight") and weight.ndim == 2
        if is_matrix and not any(size % 32 for size in weight.shape):
            blocks = [size // 32 for size in weight.shape]
            scales = 2.0 ** -torch.randint(5, 8, blocks, generator=generator)
            spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
            weights[name] = (weight / spread).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = scales
            weight = (weights[name].float() * spread).to(weight.dtype)
        rounded[name] = weight
    # Names in files differ from the model's, so transformers reads the rounded weights back.
    save_file(rounded, folder / "model.safetensors", {"format": "pt"})
    model.load_state_dict(type(model).from_pretrained(folder, dtype=model.dtype).state_dict())
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": FP8}))
    return folder
