"""The benchmark's cases.

In a name, `h` is query heads, `g` KV heads, `b` the batch and `t` tokens per request. `stress/`
cases look for cliffs between the rest.
"""

import fnmatch
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, cast, get_args

import torch

from dsa_backend.bench.engine.cases import CASES as ENGINE_CASES
from dsa_backend.bench.peers import attention, block, blocks, gqa, indexer, kda, nsa, training, v4
from dsa_backend.bench.workload import Peer, Workload
from dsa_backend.bench.workloads.attention import AttentionInputs, AttentionShape
from dsa_backend.bench.workloads.block import BlockInputs, BlockShape
from dsa_backend.bench.workloads.blocks import MODELS, BlocksInputs, BlocksShape
from dsa_backend.bench.workloads.dynamic_mask import DynamicMaskInputs, DynamicMaskShape
from dsa_backend.bench.workloads.gqa import GqaInputs, GqaShape
from dsa_backend.bench.workloads.indexer import IndexerInputs, IndexerShape
from dsa_backend.bench.workloads.kda import KdaInputs, KdaShape
from dsa_backend.bench.workloads.lists import Lists
from dsa_backend.bench.workloads.nsa import NsaInputs, NsaShape
from dsa_backend.bench.workloads.training import Step, TrainingInputs, TrainingShape
from dsa_backend.bench.workloads.v4 import V4Inputs, V4Shape

_STANDARD = [
    *(f"index_prefill/h{heads}/{n}k" for heads in (64, 32) for n in (8, 32, 128)),
    "index_prefill/h8/128k",
    *(f"index_decode/h64/b{batch}/{n}k" for batch in (1, 16, 128) for n in (32, 128)),
    *(f"attend_decode/fp8/h{heads}/b{n}" for heads in (8, 16, 64, 128) for n in (1, 16, 128)),
    *(f"attend_decode/bf16/h{heads}/b{n}" for heads in (16, 128) for n in (1, 16, 128)),
    *(f"attend_decode/fp8/h16/b32/t{tokens}/real" for tokens in (2, 4)),
    *(f"attend_prefill/bf16/{x}" for x in ("h128/uniform", "h128/shared", "h64/uniform")),
    *(f"attend_prefill/bf16/{x}" for x in ("h16/uniform", "h16/shared", "h16/real", "h8/shared")),
    *(f"attend_prefill/fp8/h{heads}/shared" for heads in (128, 16)),
    *(f"block_decode/v32/{x}" for x in ("h16/b1/32k", "h16/b16/32k", "h16/b64/8k", "h128/b32/32k")),
    *(f"block_decode/glm/h8/b{batch}/32k" for batch in (1, 16)),
    *(f"attend_backward/h128/{lists}" for lists in ("uniform", "real")),
    *(f"attend_backward/{x}" for x in ("h64/uniform", "h64/shared", "h16/shared")),
    *(f"attend_backward_deterministic/h{heads}/uniform" for heads in (64, 128)),
    "index_prefill_bf16/h64/32k",
    "score_recompute/h128/shared",
    "index_backward/h64/shared",
    *(f"train_step/{x}" for x in ("h128/shared", "h64/real")),
    *(f"gqa_decode/{x}" for x in ("h32/g8/b1", "h32/g8/b16", "h32/g8/b64", "h16/g1/b64")),
    *(f"gqa_prefill/{x}" for x in ("h32/g8/real", "h32/g8/uniform", "h16/g1/real")),
    *(f"gqa_prefill/{model}/32k" for model in MODELS),
    "gqa_backward/h32/g8/real",
    *(f"invariant/attend_decode/fp8/h16/b{batch}" for batch in (1, 128)),
    "invariant/attend_prefill/bf16/h128/shared",
    "v4_decode/h8/b128",
    "v4_prefill/h64",
    "portable/attend_decode/bf16/h16/b128",
    "portable/attend_prefill/bf16/h16/uniform",
    "portable/index_prefill/h64/32k",
    *(f"kda_prefill/h{heads}/8k" for heads in (64, 8)),
    "kda_decode/h64/b128",
    "dynamic_mask/32k",
    *(f"nsa_{step}/32k" for step in ("forward", "backward")),
]

_PREFILL_TOKENS = 4096
_CONTEXT = 32768


class Shape(Protocol):
    def shrunk(self) -> "Shape":
        """The same case at a size that a CPU can run."""

    def floor_us(self) -> float: ...


# For each kind of shape: the class of its inputs, and what finds the peers for them.
FAMILIES: dict[type, tuple[type, Callable[[Any], list[Peer]]]] = {
    IndexerShape: (IndexerInputs, indexer.peers),
    AttentionShape: (AttentionInputs, attention.peers),
    BlockShape: (BlockInputs, block.peers),
    TrainingShape: (TrainingInputs, training.peers),
    GqaShape: (GqaInputs, gqa.peers),
    BlocksShape: (BlocksInputs, blocks.peers),
    V4Shape: (V4Inputs, v4.peers),
    KdaShape: (KdaInputs, kda.peers),
    NsaShape: (NsaInputs, nsa.peers),
    DynamicMaskShape: (DynamicMaskInputs, DynamicMaskInputs.peers),
}


def _shape(name: str) -> Shape:
    def number(field: str) -> int:
        return int(field[:-1]) * 1024 if field.endswith("k") else int(field.lstrip("hgbt"))

    match name.removeprefix("portable/").split("/"):
        case ("index_prefill" | "index_prefill_bf16") as kind, heads, context:
            contexts, fp8 = (number(context),), kind == "index_prefill"
            return IndexerShape(number(heads), contexts, _PREFILL_TOKENS, decode=False, fp8=fp8)
        case "index_decode", heads, batch, context:
            return IndexerShape(number(heads), (number(context),) * number(batch), 1, decode=True)
        case "attend_decode", cache, heads, batch:
            return AttentionShape(cache, number(heads), (_CONTEXT,) * number(batch), 1, decode=True)
        case "attend_decode", cache, heads, batch, tokens, lists:
            steps = (_CONTEXT,) * number(batch), number(tokens), True, cast(Lists, lists)
            return AttentionShape(cache, number(heads), *steps)
        case "attend_prefill", cache, heads, lists:
            work = (_CONTEXT,), _PREFILL_TOKENS, False, cast(Lists, lists)
            return AttentionShape(cache, number(heads), *work)
        case "invariant", *rest if isinstance(
            shape := _shape("/".join(rest)), AttentionShape | GqaShape
        ):
            return replace(shape, batch_invariant=True)
        case "block_decode", model, heads, batch, context:
            return BlockShape(model, number(heads), number(batch), number(context))
        case "gqa_decode", heads, kv_heads, batch:
            return GqaShape("decode", number(heads), number(kv_heads), number(batch), 1)
        case ("gqa_prefill" | "gqa_backward") as kind, heads, kv_heads, lists:
            sizes = number(heads), number(kv_heads), 1, _PREFILL_TOKENS, cast(Lists, lists)
            return GqaShape("prefill" if kind == "gqa_prefill" else "backward", *sizes)
        case "gqa_prefill", model, context:
            return replace(MODELS[model], context=number(context))
        case "v4_decode", heads, batch:
            return V4Shape(number(heads), number(batch), 1)
        case "v4_prefill", heads:
            return V4Shape(number(heads), 1, _PREFILL_TOKENS)
        case ("kda_prefill" | "kda_decode") as kind, heads, tokens:
            size = number(heads), number(tokens)
            return KdaShape("decode" if kind == "kda_decode" else "prefill", *size)
        case "dynamic_mask", tokens:
            return DynamicMaskShape(number(tokens))
        case ("nsa_forward" | "nsa_backward") as kind, tokens:
            return NsaShape("forward" if kind == "nsa_forward" else "backward", number(tokens))
        case step, heads, lists if step in get_args(Step):
            return TrainingShape(cast(Step, step), number(heads), cast(Lists, lists))
    raise ValueError(f"{name} names no kernel case")


def _ragged(count: int, shortest: int, longest: int) -> tuple[int, ...]:
    """Lengths spread evenly on a log scale, in a scrambled order."""
    steps = (37 * request % count / (count - 1) for request in range(count))
    return tuple(round(shortest * (longest / shortest) ** step) for step in steps)


_STRESS: dict[str, Shape] = {
    "index_prefill/h64/19k": IndexerShape(64, (19001,), 4096, False),
    "index_prefill/h64/1024k": IndexerShape(64, (2**20,), 4096, False),
    "index_prefill/h64/ragged": IndexerShape(64, _ragged(8, 600, 100000), 509, False),
    "index_prefill/h64/32k/rising": IndexerShape(64, (32768,), 4096, False, "rising"),
    "index_prefill/h64/32k/tied": IndexerShape(64, (32768,), 4096, False, "tied"),
    "index_decode/h64/b1/1024k": IndexerShape(64, (2**20,), 1, True),
    "index_decode/h64/b16/1024k": IndexerShape(64, (2**20,) * 16, 1, True),
    "index_decode/h32/b45/69k": IndexerShape(32, (70001,) * 45, 1, True),
    "index_decode/h64/b128/4k": IndexerShape(64, (4096,) * 128, 1, True),
    "index_decode/h64/b64/ragged": IndexerShape(64, _ragged(64, 100, 131072), 1, True),
    "index_decode/h64/b16/128k/rising": IndexerShape(64, (131072,) * 16, 1, True, "rising"),
    "index_decode/h64/b16/128k/tied": IndexerShape(64, (131072,) * 16, 1, True, "tied"),
    "index_decode/h64/b16/128k/t2": IndexerShape(64, (131072,) * 16, 2, True),
    "index_decode/h64/b16/128k/t4": IndexerShape(64, (131072,) * 16, 4, True),
    "attend_decode/fp8/h16/b45": AttentionShape("fp8", 16, (32768,) * 45, 1, True),
    "attend_decode/fp8/h16/b140": AttentionShape("fp8", 16, (32768,) * 140, 1, True),
    "attend_decode/fp8/h16/b64/ragged": AttentionShape("fp8", 16, _ragged(64, 50, 32768), 1, True),
    "attend_decode/fp8/h16/b32/t2": AttentionShape("fp8", 16, (32768,) * 32, 2, True, "shared"),
    "attend_decode/fp8/h16/b32/t4": AttentionShape("fp8", 16, (32768,) * 32, 4, True, "shared"),
    "attend_decode/bf16/h32/b45": AttentionShape("bf16", 32, (32768,) * 45, 1, True),
    "attend_prefill/bf16/h8/uniform": AttentionShape("bf16", 8, (32768,), 4096, False),
    "attend_prefill/fp8/h16/uniform": AttentionShape("fp8", 16, (32768,), 4096, False),
    "attend_prefill/bf16/h16/ragged": AttentionShape(
        "bf16", 16, _ragged(8, 900, 60000), 509, False, "shared"
    ),
    "attend_prefill/fp8/h16/1024k": AttentionShape("fp8", 16, (2**20,), 4096, False, "shared"),
    **{
        f"invariant/{name}": _shape(f"invariant/{name}")
        for name in ("attend_prefill/bf16/h16/real", "gqa_prefill/h32/g8/real")
    },
    "kda_prefill/h64/8k/weak": KdaShape("prefill", 64, 8192, gate_bias=-11),
    "kda_backward/h64/8k": KdaShape("backward", 64, 8192),
    "dynamic_mask/32k/rising": DynamicMaskShape(32768, rising=True),
}

SHAPES = {name: _shape(name) for name in _STANDARD}
SHAPES |= {f"stress/{name}": shape for name, shape in _STRESS.items()}
NAMES = [*SHAPES, *ENGINE_CASES]


def matching(patterns: Sequence[str]) -> list[str]:
    """Return the cases that the globs name, or without any the kernel cases but `stress/`.

    Engine cases take minutes, so only a glob that starts with `engine` can name them.
    """
    if not patterns:
        return list(_STANDARD)
    chosen = set()
    for pattern in patterns:
        found = fnmatch.filter(ENGINE_CASES if pattern.startswith("engine") else SHAPES, pattern)
        if not found:
            raise ValueError(f"no case matches {pattern!r}; --list shows them all")
        chosen.update(found)
    return [name for name in NAMES if name in chosen]


def implementation_for(name: str, default: str) -> str:
    """`portable/` cases, and operators without Hopper kernels, run Triton's on any GPU."""
    prefixes = "portable/", "kda_decode/", "kda_backward/", "dynamic_mask/"
    in_triton = name.removeprefix("stress/").startswith(prefixes)
    return "portable" if in_triton and default != "reference" else default


def build(
    case: str | Shape, device: torch.device | str = "cuda", implementation: str | None = None
) -> Workload:
    """Make the inputs of a kernel case, and the calls that work on them."""
    shape = SHAPES[case] if isinstance(case, str) else case
    make_inputs, peers = FAMILIES[type(shape)]
    inputs = make_inputs(shape, torch.device(device))
    # Autograd runs a backward pass on its forward pass's stream, which is not the capturing one.
    is_backward = isinstance(shape, GqaShape | KdaShape | NsaShape) and shape.step == "backward"
    capturable = not (is_backward or isinstance(shape, TrainingShape))
    ours = inputs.ours(implementation)
    return Workload(ours, peers(inputs), inputs.check, shape.floor_us(), capturable)
