"""One step of a conversion: its gradients, what it keeps, and what it costs on a GPU."""

import copy
import time
import warnings

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from dsa_backend.convert import Options, passes
from dsa_backend.convert.corpus import Corpus
from dsa_backend.convert.training import Training
from dsa_backend.models.layout import one_sequence
from tests.backend.models import tiny

QWEN3_8B = {
    "model_type": "dsa_qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SMOLLM2 = {
    "model_type": "dsa_llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


def random_training(fields, length, device, dtype=torch.float32, **options):
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields), dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".indexer." in name)
    tokens = torch.randint(model.config.vocab_size, (2 * length,), dtype=torch.int32)
    corpus = Corpus(length, tokens, tokens[None, :length], tokens[:0], None)
    return model, Training(model.model, corpus, Options(**{"steps": 100} | options))


def test_gradients_are_those_of_the_divergence_from_the_stock_attention(tmp_path, seeded):
    folder = tiny.save_converted(tmp_path / "model", "qwen3")
    load = AutoModelForCausalLM.from_pretrained
    model = load(folder, dtype=torch.float32)
    stock = load(f"{folder}-dense", dtype=torch.float32, attn_implementation="eager")
    tokens, rows = torch.randint(256, (40,)), torch.tensor([0, 7, 20, 21, 39])
    indexers = {n: copy.deepcopy(model.model.layers[n].self_attn.indexer) for n in (0, 2)}

    distillation = passes.DistillationPass(one_sequence(40, tokens.device), rows)
    hidden = passes.run(model.model, tokens, distillation)

    with torch.no_grad():
        seen = stock.model(tokens[None], output_attentions=True, output_hidden_states=True)
        cos, sin = stock.model.rotary_emb(hidden, torch.arange(40)[None])
    assert_close(hidden, seen.last_hidden_state[0], atol=1e-4, rtol=0)
    for layer, owner in enumerate([0, 0, 2]):
        normed = stock.model.layers[owner].input_layernorm(seen.hidden_states[owner][0]).detach()
        q, keys, weights = (x.double() for x in indexers[owner](normed, (cos[0], sin[0])))
        scores = ((q @ keys.T).relu() * weights[:, :, None]).sum(1)
        predicted = scores.masked_fill(torch.ones(40, 40).tril() == 0, -1e9).log_softmax(1)
        target = seen.attentions[layer][0].double().mean(0)
        loss = (target.xlogy(target) - target * predicted).sum(1)[rows].mean()
        loss.backward()
        assert_close(distillation.losses[layer], loss.float())
    for layer, indexer in indexers.items():
        for name, parameter in model.model.layers[layer].self_attn.indexer.named_parameters():
            assert_close(parameter.grad, indexer.get_parameter(name).grad)
    assert all(x.grad is None for name, x in model.named_parameters() if ".indexer." not in name)


def test_the_scale_of_a_layers_input_does_not_change_what_is_learned(seeded):
    fields = SMOLLM2 | {"hidden_size": 192, "num_attention_heads": 3, "num_hidden_layers": 1}
    model, _ = random_training(fields | {"vocab_size": 64}, 128, "cpu")
    corpus = Corpus(128, torch.randint(64, (999,)), None, torch.zeros(0), None)
    losses = []
    for scale in (1, 64):
        decoder = copy.deepcopy(model.model)
        attention = decoder.layers[0].self_attn
        with torch.no_grad():
            decoder.layers[0].input_layernorm.weight *= scale
            attention.q_proj.weight *= 8 / scale
            attention.k_proj.weight *= 8 / scale
        training = Training(decoder, corpus, Options(steps=4))
        training.run(lambda state: None, progress=False)
        losses.append(training.losses)
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def peak_bytes(length, layers):
    """Of the frozen pass with its losses, less the gradients that it leaves."""
    fields = SMOLLM2 | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
    fields |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": layers}
    decoder = random_training(fields, 128, "cpu")[0].model
    distillation = passes.DistillationPass(
        one_sequence(length, decoder.device), torch.arange(length - 8, length)
    )
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        passes.run(decoder, torch.randint(64, (length,)), distillation)
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    held = torch.tensor([event.nbytes() for event in events]).cumsum(0)
    return int(held.max() - held[-1])


def test_memory_is_linear_in_length_and_does_not_grow_with_depth():
    peak = peak_bytes(1024, 2)
    assert 2 * peak < peak_bytes(4096, 2) < 4.2 * peak
    assert peak_bytes(1024, 6) < 1.1 * peak


@pytest.mark.gpu("portable")
@pytest.mark.parametrize(
    ("fields", "length"), [(SMOLLM2, 8192), (QWEN3_8B, 32768)], ids=["135m", "8b"]
)
def test_a_step_fits_one_gpu_and_never_waits_for_it(fields, length, seeded, caplog):
    if fields is QWEN3_8B and torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    torch.cuda.reset_peak_memory_stats()
    _, training = random_training(fields, length, "cuda", torch.bfloat16)
    training.step(0)
    torch.cuda.synchronize()
    started, steps = time.perf_counter(), 1 if fields is QWEN3_8B else 10
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for number in range(1, 1 + steps):
                training.step(number)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    seconds, peak = (time.perf_counter() - started) / steps, torch.cuda.max_memory_allocated()
    training.read_losses()
    print(f"\n{length} tokens: {seconds:.3f} s a step, peak {peak / 1e9:.1f} GB, {training.losses}")
    assert peak < 40e9 and len(training.losses) == 1 + steps and min(training.losses) > 0
    assert not [f"{w.filename}:{w.lineno}" for w in caught if "called a synchron" in str(w.message)]
    assert "slow PyTorch reference" not in caplog.text
