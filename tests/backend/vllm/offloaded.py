"""The same requests with and without host offload, and what shows that rows came from the host."""

from unittest import mock

from vllm import SamplingParams
from vllm.v1.worker.gpu.warmup import warmup_kernels

from dsa_backend.vllm import support


def run(llm, rounds, new_tokens, figures):
    """Each round's prompts run together, and may hit the prefixes of earlier rounds."""
    scheduler, steps, preempted = llm.llm_engine.engine_core.engine_core.scheduler, [], []
    schedule, is_offloading = scheduler.schedule, support.is_offloading(llm.llm_engine.vllm_config)

    def noted(*arguments, **options):
        step = schedule(*arguments, **options)
        preempted.extend(step.preempted_req_ids or ())
        if step.num_scheduled_tokens:
            sizes = list(step.num_scheduled_tokens.values())
            steps.append((sizes, is_offloading and _reads_host(step.kv_connector_metadata)))
        return step

    everything = llm.llm_engine.model_config.max_logprobs
    sampling = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False, logprobs=everything
    )
    results = []
    with mock.patch.object(scheduler, "schedule", noted):
        for prompts in rounds:
            inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
            results += map(figures, llm.generate(inputs, sampling, use_tqdm=False))
    return {
        "requests": results,
        "steps": [sizes for sizes, _ in steps],
        "steps_from_host": [sizes for sizes, reads_host in steps if reads_host],
        "preemptions": len(preempted),
        "loaded_rows": llm.collective_rpc(_loaded_rows)[0] if is_offloading else [],
    }


def warm_up(worker):
    runner = worker.model_runner
    runner._dummy_run(48)
    runner._dummy_run(3 * runner.decode_query_len, uniform_decode=True)
    native = "vllm.v1.sample.ops.topk_topp_sampler.apply_top_k_top_p_cpu"
    with mock.patch(native, lambda logits, *_: logits):
        warmup_kernels(runner, worker.execute_model, worker.sample_tokens)


def _reads_host(metadata):
    own = getattr(metadata, "metadata", [metadata])[0]  # the first, if there are two connectors
    return not own.all_context_pages_on_device


def _loaded_rows(worker):
    """For each layer with an indexer, how many rows went into hot buffers."""
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    runtimes = [x.hisparse_cache.runtime for x in layers if hasattr(x, "hisparse_cache")]
    return [x.index_group.swap_stats.tolist()[1] for x in runtimes if x.is_group_leader]
