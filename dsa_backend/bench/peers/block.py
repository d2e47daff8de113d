"""Stock vLLM's own attention layer, built outside an engine, with the backend that it chooses."""

import functools
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsa_backend.bench import released
from dsa_backend.bench.workload import PAGE, Call, Peer
from dsa_backend.bench.workloads.block import BlockInputs
from dsa_backend.convert.folder import write_json


def peers(inputs: BlockInputs) -> list[Peer]:
    return [Peer("stock vLLM", functools.partial(_prepare, inputs))]


@torch.inference_mode()
def _prepare(inputs: BlockInputs) -> Call:
    from vllm.config import CUDAGraphMode, set_current_vllm_config
    from vllm.forward_context import set_forward_context

    logging.getLogger("vllm").setLevel(logging.ERROR)  # it shares our standard output
    config = _engine_config(inputs)
    with set_current_vllm_config(config):
        _start_worker(inputs.x.device)
        layer = _load_layer(inputs, config)
        metadata = _describe_step(inputs, config)
    slots, mode = dict.fromkeys(metadata, inputs.slots), CUDAGraphMode.FULL

    @torch.inference_mode()
    def run() -> tuple[Tensor, Tensor]:
        tokens = len(inputs.x)
        with set_forward_context(
            metadata, config, tokens, cudagraph_runtime_mode=mode, slot_mapping=slots
        ):
            return layer(inputs.positions, inputs.x), layer.topk_indices_buffer[:tokens]

    return run


def _engine_config(inputs: BlockInputs) -> Any:
    from vllm import EngineArgs

    shape = inputs.shape
    released.register_with_vllm()
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), shape.config)
        return EngineArgs(
            model=folder,
            skip_tokenizer_init=True,
            kv_cache_dtype="fp8",
            block_size=PAGE,
            max_model_len=shape.context,
            max_num_seqs=shape.batch,
            max_num_batched_tokens=2048,
            kernel_config={"enable_jit_warmup": False},
        ).create_engine_config()


@functools.cache
def _start_worker(device: torch.device) -> None:
    from vllm import distributed
    from vllm.platforms import current_platform
    from vllm.utils import network_utils, torch_utils
    from vllm.v1.worker.workspace import init_workspace_manager

    if device.type == "cuda":
        torch.cuda.synchronize()
        torch_utils.current_stream()  # its first call leaves the default stream
    store = network_utils.get_file_store_init_method()
    distributed.init_distributed_environment(1, 0, store, 0, current_platform.dist_backend)
    distributed.ensure_model_parallel_initialized(1, 1)
    init_workspace_manager(device)


def _load_layer(inputs: BlockInputs, config: Any) -> Any:
    from vllm.model_executor.model_loader.utils import process_weights_after_loading
    from vllm.models.deepseek_v32.nvidia import model
    from vllm.utils.torch_utils import set_default_torch_dtype

    weights, indexer, device = inputs.weights, inputs.weights.indexer, inputs.x.device
    assert indexer is not None
    values = {
        "q_a_layernorm.weight": weights.q_norm.weight,
        "kv_a_layernorm.weight": weights.kv_norm.weight,
        "indexer.k_norm.weight": indexer.key_norm.weight,
        "indexer.k_norm.bias": indexer.key_norm.bias,
    }
    for name, linear in inputs.linears.items():
        values |= {f"{name}.weight": linear.weight, f"{name}.weight_scale_inv": linear.scales}
    rows = config.scheduler_config.max_num_batched_tokens
    with set_default_torch_dtype(torch.bfloat16):
        with device:
            layer = model.DeepseekV32Attention(
                vllm_config=config,
                config=config.model_config.hf_config,
                prefix="model.layers.0.self_attn",
                topk_indices_buffer=inputs.ends.new_empty(rows, inputs.shape.k),
            )
        for name, value in values.items():
            layer.get_parameter(name).data.copy_(value)
        process_weights_after_loading(layer, config.model_config, device)
    layer.indexer.wk_weights_proj.weight.copy_(indexer.key.weight)
    layer.kv_cache, layer.indexer.k_cache.kv_cache = inputs.pages, inputs.index_pages
    return layer


def _describe_step(inputs: BlockInputs, config: Any) -> dict[str, Any]:
    """The metadata of the layer and of its index cache, which an engine builds once a step."""
    from vllm.v1.attention.backend import CommonAttentionMetadata

    shape, device = inputs.shape, inputs.x.device
    starts = torch.arange(shape.batch + 1, dtype=torch.int32)
    step = CommonAttentionMetadata(
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=inputs.ends,
        seq_lens_cpu_upper_bound=inputs.ends.cpu(),
        num_reqs=shape.batch,
        num_actual_tokens=shape.batch,
        max_query_len=1,
        max_seq_len=shape.context,
        block_table_tensor=inputs.table,
        slot_mapping=inputs.slots,
        positions=inputs.positions,
    )
    metadata = {}
    for name, cache in config.compilation_config.static_forward_context.items():
        builder = cache.get_attn_backend().get_builder_cls()
        options = {"block_table_width": inputs.table.shape[1]}
        options = options if builder.requires_block_table_width else {}
        spec = cache.get_kv_cache_config(config).spec
        metadata[name] = builder(spec, [name], config, device, **options).build(0, step)
    return metadata
