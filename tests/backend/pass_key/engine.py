"""`tests.backend.vllm.engine` with phases for the pass-key model, whose prompts are text."""

import sys
from pathlib import Path
from unittest import mock

import torch
from torch.nn import functional
from vllm import SamplingParams
from vllm.platforms import current_platform

import dsa_kv_cache
from tests.backend.vllm import engine
from tests.backend.vllm.cpu_math import quantise_queries, rotate


class Engine(engine.Engine):
    def selections(self):
        """For each traced prompt: its tokens, the answer, and indices [layers, tokens, top-k]."""
        (layers,) = self.llm.apply_model(lambda model: list(model.model.layers))
        steps = {layer.self_attn: [] for layer in layers}

        def record(attention, arguments, output):
            steps[attention].append(attention.topk_indices_buffer[: len(output)].cpu().clone())

        hooks = [attention.register_forward_hook(record) for attention in steps]
        results = []
        for prompt in self.job["traced"]:
            (output,) = self._complete([prompt])  # alone, so that rows are positions
            tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]]
            indices = torch.stack([torch.cat(rows)[: len(tokens)] for rows in steps.values()])
            results.append((tokens, output.outputs[0].text, indices))
            for rows in steps.values():
                rows.clear()
        for hook in hooks:
            hook.remove()
        return results

    def answers(self):
        return self._answer(self.job["prompts"])

    def random_indexer(self):
        self.llm.apply_model(_randomise_indexers)
        return self._answer(self.job["prompts"][: self.job["random_prompts"]])

    def _answer(self, prompts):
        if current_platform.is_cpu():
            # Interpreting these kernels takes seconds for each prompt.
            mock.patch("dsa_backend.vllm.layer.fused_norm_rope", _write_keys).start()
            mock.patch("dsa_backend.vllm.layer.prepare_queries", _prepare_queries).start()
            mock.patch("vllm.models.deepseek_v32.nvidia.model.fused_embed_norm", _embed).start()
        return [output.outputs[0].text for output in self._complete(prompts)]

    def _complete(self, prompts):
        self.llm.reset_prefix_cache()
        sampling = SamplingParams(temperature=0, max_tokens=self.job["new_tokens"])
        return self.llm.generate(prompts, sampling, use_tqdm=False)


@torch.inference_mode()
def _randomise_indexers(model):
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if ".indexer." in name and weight.ndim == 2:
            weight.normal_(std=0.05)


def _prepare_queries(positions, q_rope, angles, rotated, index_q, index_angles, *rest):
    """Our query kernel in PyTorch."""
    rotated.copy_(rotate(q_rope, angles[positions], interleaved=True))
    if index_q is None:
        return None, None
    weights, softmax_scale, head_scale, interleaved = rest
    front = rotate(index_q[..., :64], index_angles[positions], interleaved)
    index_q = torch.cat((front, index_q[..., 64:].float()), dim=-1)
    return quantise_queries(index_q, weights.float() * softmax_scale * head_scale)


def _embed(tokens, table, chain_weight, eps):
    """vLLM's `fused_embed_norm` in PyTorch."""
    rows = table[tokens]
    return rows, functional.rms_norm(rows, chain_weight.shape, chain_weight, eps)


def _write_keys(
    positions,
    q,
    q_gain,
    q_epsilon,
    latent,
    latent_gain,
    latent_epsilon,
    rope,
    angles,
    index_keys,
    index_gain,
    index_bias,
    index_epsilon,
    index_angles,
    indices,
    **given,
):
    """vLLM's `fused_norm_rope` in PyTorch."""
    latent = given["kv_c_out"].copy_(
        functional.rms_norm(latent, latent_gain.shape, latent_gain, latent_epsilon)
    )
    rope = given["k_pe_out"].copy_(rotate(rope[:, None], angles[positions], True)[:, 0])
    keys = functional.layer_norm(
        index_keys.float(), index_gain.shape, index_gain, index_bias, index_epsilon
    )
    keys[:, :64] = rotate(keys[:, None, :64], index_angles[positions], False)[:, 0]
    dsa_kv_cache.write_latent(given["mla_kv_cache"], latent, rope, given["slot_mapping"])
    dsa_kv_cache.write_index_keys(given["indexer_k_cache"], keys, given["indexer_slot_mapping"])
    indices[: len(positions)] = -1
    return functional.rms_norm(q, q_gain.shape, q_gain, q_epsilon)


if __name__ == "__main__":
    with mock.patch.object(engine, "Engine", Engine):
        engine.main([Path(argument) for argument in sys.argv[1:]])
