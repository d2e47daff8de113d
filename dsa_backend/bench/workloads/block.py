"""Benchmark inputs for a layer's whole attention block in decode: block-FP8 weights, FP8 pages."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import dsa_kernels
import dsa_kv_cache
from dsa_backend.bench import released, workload
from dsa_backend.bench.workload import PAGE, TOP_K, Random, WrongResultError
from dsa_kernels import IndexerWeights, LatentWeights, Linear, Norm, formats
from dsa_kernels.formats import GROUP_SIZE, INDEX_DIM, LATENT_DIM, ROPE_DIM

_THETA = 1e4
# The oracle quantises no activation. Each of the three that a layer does adds an error of 2.7%.
_TOLERANCE, _LEAST_RECALL = 0.1, 0.85


@dataclass(frozen=True)
class BlockShape:
    model: str
    heads: int
    batch: int
    context: int
    k: int = TOP_K
    narrowed: bool = False

    @property
    def config(self) -> dict[str, Any]:
        ranks = released.CONFIGS[self.model]["num_attention_heads"] // self.heads
        config = released.rank_config(self.model, ranks, 1) | {"index_topk": self.k}
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": _THETA}
        return config | ({"hidden_size": 256, "q_lora_rank": 128} if self.narrowed else {})

    def matrices(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each block-FP8 projection, by its name in vLLM."""
        config, heads = self.config, self.heads
        hidden, rank = config["hidden_size"], config["q_lora_rank"]
        key, value = config["qk_nope_head_dim"], config["v_head_dim"]
        return {
            "fused_qkv_a_proj": (rank + LATENT_DIM + ROPE_DIM, hidden),
            "q_b_proj": (heads * (key + ROPE_DIM), rank),
            "kv_b_proj": (heads * (key + value), LATENT_DIM),
            "o_proj": (hidden, heads * value),
            "indexer.wq_b": (config["index_n_heads"] * INDEX_DIM, rank),
        }

    def shrunk(self) -> "BlockShape":
        return replace(self, heads=2, batch=min(self.batch, 2), context=256, k=64, narrowed=True)

    def floor_us(self) -> float:
        """Reading each weight, index key and selected row once."""
        config = self.config
        sizes = {name: outputs * inputs for name, (outputs, inputs) in self.matrices().items()}
        in_bf16 = sizes.pop("kv_b_proj")
        in_bf16 += (INDEX_DIM + config["index_n_heads"]) * config["hidden_size"]
        cached = self.context * formats.FP8_INDEX_BYTES + self.k * formats.FP8_LATENT_BYTES
        read = sum(sizes.values()) + 2 * in_bf16 + self.batch * cached
        return workload.EMPTY_GRAPH_US + read / workload.MEMORY_BYTES


class BlockInputs:
    def __init__(self, shape: BlockShape, device: torch.device) -> None:
        self.shape, random, config = shape, Random(device), shape.config
        self.x = random.normal(shape.batch, config["hidden_size"], dtype=torch.bfloat16)
        self.linears = {name: _linear(random, *size) for name, size in shape.matrices().items()}
        self.weights = self._weights(random)
        self.scale = (config["qk_nope_head_dim"] + ROPE_DIM) ** -0.5

        self.table = random.block_table(shape.batch, shape.context)
        self.requests = torch.arange(shape.batch, dtype=torch.int32, device=device)
        self.ends = torch.full_like(self.requests, shape.context)
        self.positions = self.ends.long() - 1
        self.slots = workload.slots_of(self.table, self.requests, self.positions[:, None])[:, 0]
        options: Any = {"dtype": torch.float8_e4m3fn, "device": device}
        self.pages = dsa_kv_cache.empty_latent_pages(self.table.numel(), PAGE, **options)
        self.index_pages = dsa_kv_cache.empty_index_pages(self.table.numel(), PAGE, **options)
        for slots in torch.arange(self.table.numel() * PAGE, device=device).split(1 << 16):
            rows = random.normal(len(slots), LATENT_DIM + ROPE_DIM + INDEX_DIM).bfloat16()
            latent, rope, keys = rows.split([LATENT_DIM, ROPE_DIM, INDEX_DIM], 1)
            dsa_kv_cache.write_latent(self.pages, latent, rope, slots)
            dsa_kv_cache.write_index_keys(self.index_pages, keys, slots)

    def _weights(self, random: Random) -> LatentWeights:
        config, linears = self.shape.config, self.linears
        hidden, epsilon = config["hidden_size"], config["rms_norm_eps"]

        def gains(width: int) -> Tensor:
            return (0.5 + random.uniform(width)).bfloat16()

        index_down = random.normal(INDEX_DIM + config["index_n_heads"], hidden) * hidden**-0.5
        indexer = IndexerWeights(
            Linear(index_down.bfloat16()),
            Norm(gains(INDEX_DIM).float(), 1e-6, 0.1 * random.normal(INDEX_DIM)),
            linears["indexer.wq_b"],
            config.get("indexer_rope_interleave", False),
        )
        up = _dequantised(linears["kv_b_proj"]).bfloat16().unflatten(0, (self.shape.heads, -1))
        key, value = up.tensor_split([config["qk_nope_head_dim"]], 1)
        speeds = _THETA ** -(torch.arange(0, ROPE_DIM, 2, device=random.device) / ROPE_DIM)
        turns = torch.arange(self.shape.context, device=random.device)[:, None] * speeds
        return LatentWeights(
            down=linears["fused_qkv_a_proj"],
            q_norm=Norm(gains(config["q_lora_rank"]), epsilon),
            kv_norm=Norm(gains(LATENT_DIM), epsilon),
            query=linears["q_b_proj"],
            key=key,
            value=value,
            output=linears["o_proj"],
            angles=torch.cat([turns.cos(), turns.sin()], 1).bfloat16(),
            indexer=indexer,
        )

    def ours(self, implementation: str | None) -> workload.Call:
        shape, weights, paging = self.shape, self.weights, (self.table, self.requests)
        caches = (self.pages, self.slots, self.index_pages, self.slots)
        lengths, indices = self.ends.clamp(max=shape.k), self.ends.new_empty(shape.batch, shape.k)
        step: Any = {"tokens_per_request": 1, "implementation": implementation}

        def run() -> tuple[Tensor, Tensor]:
            q, index = dsa_kernels.project_latent(
                self.x, weights, self.positions, *caches, implementation=implementation
            )
            assert index is not None
            scored = (index.q, self.index_pages, index.weights, *paging, self.ends, shape.k)
            out = dsa_kernels.Selection(indices)
            dsa_kernels.paged_indexer_topk(*scored, max_keys=shape.context, out=out, **step)
            listed = (q, self.pages, indices, self.scale, *paging, weights)
            return dsa_kernels.attend_and_project(*listed, lengths=lengths, **step), indices

        return run

    def check(self, result: tuple[Tensor, Tensor]) -> None:
        """Against FP64: the new rows, most of the selection, and the output for that selection."""
        (out, indices), weights = result, self.weights
        workload.check_finite("the output", out)
        new_rows, new_keys, q, index_q, head_weights = self._project()
        for name, pages, exact in (
            ("row", self.pages, new_rows),
            ("key", self.index_pages, new_keys),
        ):
            stored = _read(pages, self.slots)
            workload.check_near(f"the cached {name}", stored, exact, _TOLERANCE, dim=1)

        rows, attended = workload.sample_rows(len(out)), []
        everything = torch.arange(self.shape.context, device=out.device)
        for row in rows:
            (slots,) = workload.slots_of(self.table, self.requests[row, None], everything[None])
            scores = head_weights[row] @ (index_q[row] @ _read(self.index_pages, slots).T).relu_()
            found = torch.isin(scores.topk(self.shape.k).indices, indices[row]).double().mean()
            if not found >= _LEAST_RECALL:
                raise WrongResultError(f"row {row} selects only {found:.0%} of the best keys")
            keys = _read(self.pages, slots[indices[row]])
            attended.append((self.scale * q[row] @ keys.T).softmax(1) @ keys[:, :LATENT_DIM])
        values = torch.einsum("thl,hvl->thv", torch.stack(attended), weights.value.double())
        exact = values.flatten(1) @ _dequantised(weights.output).T
        workload.check_near("the output", out[rows], exact, _TOLERANCE, dim=1)

    def _project(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        weights, indexer, x = self.weights, self.weights.indexer, self.x.double()
        assert indexer is not None and indexer.key_norm.bias is not None
        turn = torch.complex(*weights.angles[self.shape.context - 1].double().chunk(2))

        def rms_norm(values: Tensor, norm: Norm) -> Tensor:
            return functional.rms_norm(values, norm.weight.shape, eps=norm.epsilon) * norm.weight

        def rotated(values: Tensor, interleaved: bool = True) -> Tensor:
            pairs = values[..., :ROPE_DIM].unflatten(-1, (-1, 2) if interleaved else (2, -1))
            pairs = pairs if interleaved else pairs.mT
            pairs.copy_(torch.view_as_real(torch.complex(*pairs.unbind(-1)) * turn))
            return values

        down = x @ _dequantised(weights.down).T
        q_latent, latent, rope = down.split([weights.rank, LATENT_DIM, ROPE_DIM], 1)
        rows = torch.cat([rms_norm(latent, weights.kv_norm), rotated(rope)], 1)
        q_latent = rms_norm(q_latent, weights.q_norm)
        q = (q_latent @ _dequantised(weights.query).T).unflatten(1, (self.shape.heads, -1))
        absorbed = torch.einsum("thp,hpl->thl", q[..., :-ROPE_DIM], weights.key.double())
        q = torch.cat([absorbed, rotated(q[..., -ROPE_DIM:])], 2)

        keys, head_weights = (x @ _dequantised(indexer.key).T).tensor_split([INDEX_DIM], 1)
        norm = indexer.key_norm
        keys = functional.layer_norm(keys, (INDEX_DIM,), eps=norm.epsilon) * norm.weight
        index_q = (q_latent @ _dequantised(indexer.query).T).unflatten(1, (-1, INDEX_DIM))
        keys = rotated(keys + indexer.key_norm.bias, indexer.interleaved)
        return rows, keys, q, rotated(index_q, indexer.interleaved), head_weights


def _linear(random: Random, outputs: int, inputs: int) -> Linear:
    """Scales are powers of two, which vLLM leaves as they are."""
    blocks = random.uniform(-(-outputs // GROUP_SIZE), inputs // GROUP_SIZE)
    scales = ((0.5 + blocks) * inputs**-0.5 / 64).log2().round().exp2()
    codes = (64 * random.normal(outputs, inputs)).clamp_(-448, 448)
    return Linear(codes.to(torch.float8_e4m3fn), scales)


def _dequantised(linear: Linear) -> Tensor:
    weight = linear.weight.double()
    if linear.scales is not None:
        factors = linear.scales.repeat_interleave(GROUP_SIZE, 0)[: len(weight), :, None]
        weight.unflatten(1, (-1, GROUP_SIZE)).mul_(factors)
    return weight


def _read(pages: Tensor, slots: Tensor) -> Tensor:
    return formats.dequantise(formats.gather(pages, slots // PAGE, slots % PAGE)).double()
