"""The shipped model, and a fine-tuned copy of it, in the real vLLM engine with `DSA`."""

import importlib.util
import json
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dsa_kernels
from dsa_backend import finetune
from dsa_backend.offline import DEFAULT_MODEL
from serving_examples.pass_key.model import TOP_K
from tests.backend.offline.oracle import runner_log_probabilities
from tests.backend.pass_key import problems
from tests.backend.vllm import jobs, plugin

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

ENGINE = {
    "attention_backend": "DSA",
    "enforce_eager": True,  # a graph would not run the hooks that record selections
    "kernel_config": jobs.NO_WARM_UP,
    "kv_cache_memory_bytes": 128 << 20,
    "max_model_len": 1024,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 2048,
}
OPTIONS = {
    "cpu": ENGINE | {"dtype": "float32", "compilation_config": {"custom_ops": ["none"]}},
    "cuda": ENGINE | {"dtype": "bfloat16", "gpu_memory_utilization": 0.02},
}
PROMPTS = {"cpu": 8, "cuda": 400}
# In FP32 only near-ties differ. In BF16 the two sides round their hidden states in other places.
LEAST_OVERLAP = {"cpu": 0.999, "cuda": 0.95}
LESSON = ("The code word is", " kestrel")


class Served:
    def __init__(self, device, folder):
        self.device, self.options = device, OPTIONS[device]
        self.problems = problems.fresh(PROMPTS[device])
        self.traced = self.problems[: max(len(self.problems) // 40, 1)]
        self.random_prompts = len(self.problems) // 4
        self.shipped = jobs.Job(
            folder / "shipped",
            options=self.options | {"model": DEFAULT_MODEL},
            phases=["selections", "answers", "random_indexer"],
            prompts=[problem.prompt for problem in self.problems],
            traced=[problem.prompt for problem in self.traced],
            random_prompts=self.random_prompts,
            new_tokens=10,
        )
        self.tuned = jobs.Job(
            folder / "tuned",
            options=self.options | {"model": self._teach_lesson(folder / "merged")},
            phases=["answers"],
            prompts=[LESSON[0]],
            new_tokens=10,
        )
        arguments = ["-m", "tests.backend.pass_key.engine", self.shipped.folder, self.tuned.folder]
        environment = plugin.environment(folder / "plugin") if device == "cpu" else None
        seconds = 600 + 10 * len(self.problems)
        self.process = jobs.Process(arguments, folder / "launch.txt", seconds, environment)
        self.shipped.process = self.tuned.process = self.process

    def load(self):
        model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=self.options["dtype"])
        return model.to(self.device)

    def _teach_lesson(self, folder):
        peft = pytest.importorskip("peft")
        torch.manual_seed(0)
        targets = ["q_b_proj", "kv_b_proj", "o_proj", "down_proj", "wq_b", "wk", "weights_proj"]
        model = peft.get_peft_model(self.load(), peft.LoraConfig(target_modules=targets))
        finetune.enable(model)
        tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
        ids = [*tokenizer.encode("".join(LESSON)), tokenizer.eos_token_id]
        tokens = torch.tensor([ids], device=self.device)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for _ in range(30):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.merge_and_unload().save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def served(request, tmp_path_factory):
    served = Served(request.param, tmp_path_factory.mktemp("pass_key"))
    yield served
    served.process.stop()


def test_vllm_recalls_fresh_keys(served):
    texts = served.shipped.result("answers")
    assert "DSA took over the indexer (32 heads)" in served.shipped.log
    assert problems.share_right("vLLM", served.problems, texts) >= 0.95


def test_vllm_fails_with_a_random_indexer(served):
    asked = served.problems[: served.random_prompts]
    texts = served.shipped.result("random_indexer")
    assert problems.share_right("vLLM, random indexer", asked, texts) <= 0.05


def test_training_selects_what_vllm_selects(served):
    """Here vLLM's own kernel writes the caches, on the CPU too."""
    traces = served.shipped.result("selections")
    assert [text for _, text, _ in traces] == [problem.answer for problem in served.traced]
    model = served.load()
    overlaps = {}
    for rounded in (True, False):
        finetune.enable(model, **({} if rounded else {"fp8_indexer": False}))
        rows = [_overlap(_selections(model, tokens), indices) for tokens, _, indices in traces]
        shares = torch.cat(rows, 1)
        overlaps[rounded] = shares.mean(1)
        print(
            f"\nfp8_indexer={rounded}: over {shares.shape[1]} queries, the layers' overlap is "
            f"{shares.mean(1).tolist()}, and {(shares == 1).float().mean(1).tolist()} are identical"
        )
    assert overlaps[True].min() >= LEAST_OVERLAP[served.device]
    if served.device == "cpu":
        assert (overlaps[True] > overlaps[False]).all()


def test_the_embedded_runner_selects_what_vllm_selects(served):
    traces, model = served.shipped.result("selections"), served.load()
    for tokens, _, indices in traces:
        attend = mock.Mock(wraps=dsa_kernels.paged_sparse_attention)
        with mock.patch("dsa_kernels.paged_sparse_attention", attend), torch.no_grad():
            runner_log_probabilities(model, [tokens], model.dtype, decoded=1, step_tokens=1024)
        lists = [call.args[2].cpu() for call in attend.call_args_list]  # by step, then layer
        ours = torch.stack([torch.cat(lists[layer :: len(indices)]) for layer in (0, 1)])
        assert _overlap(ours, indices).mean(1).min() >= LEAST_OVERLAP[served.device]


def test_train_merge_save_and_serve(served):
    assert served.tuned.result("answers") == [LESSON[1]]


@pytest.mark.gpu
def test_the_first_command_on_a_gpu(tmp_path):
    """With every default: vLLM's warm-up, CUDA graphs and a spawned engine."""
    prompts, output = problems.BUNDLED, tmp_path / "out.jsonl"
    arguments = ["-m", "dsa_backend.cli", "generate", "--prompts", prompts, "--output", output]
    process = jobs.Process([*arguments, "--gpu-memory-utilization=0.1"], tmp_path / "log.txt", 900)
    try:
        assert process.succeeds(), jobs.tail(process.log)
    finally:
        process.stop()
    assert "DSA took over" in process.log.read_text()
    problems.assert_bundled_keys_recalled(map(json.loads, output.read_text().splitlines()))


@torch.no_grad()
def _selections(model, tokens):
    """The indices [layers, tokens, top-k] with which a training pass attends."""
    with mock.patch("dsa_kernels.sparse_attention", wraps=dsa_kernels.sparse_attention) as attend:
        model(torch.tensor([tokens], device=model.device))
    return torch.stack([call.args[2] for call in attend.call_args_list]).cpu()


def _overlap(ours, theirs):
    """The share of keys in common, [layers, queries], for the queries that have a choice."""
    ours, theirs = ours[:, TOP_K:], theirs[:, TOP_K:]
    assert ours.min() >= 0 and ours.shape == theirs.shape
    return (ours[..., None] == theirs[..., None, :]).any(-1).float().mean(-1)
