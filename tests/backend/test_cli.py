"""The command as a user meets it: standard output, messages and exit statuses."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dsa_backend.cli import _COMMANDS, main
from tests.backend.offline import batches
from tests.backend.pass_key import problems

EXAMPLES = Path(__file__).parents[2] / "serving_examples"
GENERATE = ["generate", "--engine", "embedded", "--prompts"]


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setenv("DSA_IMPLEMENTATION", "reference")
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@pytest.mark.parametrize("command", ["", *_COMMANDS])
def test_help_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "dsa_backend.cli", *command.split()]
    result = subprocess.run([*arguments, "--help"], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith("usage: dsa-backend") and "argparse" in imported
    assert not imported & {"torch", "transformers", "vllm", "cutlass"}


def test_the_bundled_prompts_on_the_default_model(capfd, caplog):
    assert main([*GENERATE, str(problems.BUNDLED), "--kv-cache-dtype=fp8"]) == 0
    out, err = capfd.readouterr()
    results = list(map(json.loads, out.splitlines()))
    problems.assert_bundled_keys_recalled(results)
    assert list(results[0]) == ["index", "prompt", "text", "token_ids", "finish_reason", "settings"]
    assert "tokens/s" in err
    assert "only recalls pass keys" in caplog.text and "float8_e4m3fn" in caplog.text


def stop_at_first_result(arguments, output, how):
    with subprocess.Popen(
        [sys.executable, "-m", "dsa_backend.cli", *arguments, "--max-num-seqs=1"],
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts its background jobs with the signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.02)
        process.send_signal(how)
        log = process.stderr.read()
    return process.returncode, log


def test_an_interrupted_run_resumes(tmp_path):
    prompts, output = tmp_path / "prompts.txt", tmp_path / "out.jsonl"
    prompts.write_text("".join(f"prompt {index}\n" for index in range(100)))
    arguments = [*GENERATE, str(prompts), "--output", str(output), "--max-tokens=2"]
    status, log = stop_at_first_result(arguments, output, signal.SIGINT)
    assert status == 130 and "Traceback" not in log, log
    before = output.read_bytes()
    assert 0 < before.count(b"\n") < 100

    assert main(arguments) == 0
    assert output.read_bytes().startswith(before)
    indices = [json.loads(line)["index"] for line in output.read_bytes().splitlines()]
    assert sorted(indices) == list(range(100))


def test_a_killed_batch_job_resumes_and_reports_its_error_rows(tmp_path, capfd, caplog):
    kinds = (batches.chat, batches.text)
    lines = [kinds[n % 2](f"line {n}", n=2, max_tokens=2) for n in range(20)]
    prompts = batches.save(tmp_path / "batch.jsonl", [batches.text("bad", top_p=7), *lines])
    arguments, output = (
        [*GENERATE, str(prompts), "--stop", "7", "--top-k=9", "--dtype=float32"],
        tmp_path / "out",
    )
    status, _ = stop_at_first_result([*arguments, f"--output={output}"], output, signal.SIGKILL)
    before = output.read_bytes()
    assert status == -signal.SIGKILL and 0 < before.count(b"\n") < 20

    assert main([*arguments, f"--output={output}"]) == main(arguments) == 3
    assert output.read_bytes().startswith(before) and "bad: top_p must be" in caplog.text
    resumed, whole = (
        sorted((row["custom_id"], row["response"]["body"].get("choices")) for row in rows)
        for rows in (
            map(json.loads, t.splitlines()) for t in (output.read_text(), capfd.readouterr().out)
        )
    )
    assert resumed == whole and len(whole) == 21


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*GENERATE, "bad.jsonl"], "bad.jsonl, line 2: not valid JSON"),
        ([*GENERATE, "missing.txt"], "cannot read prompts from missing.txt"),
        ([*GENERATE, "good.txt", "--output", "good.txt"], "line 1 is not a result"),
        ([*GENERATE, "good.txt", "--model", "./missing"], "does not exist"),
        ([*GENERATE, "good.txt", "--max-tokens", "0"], "max_tokens must be"),
        ([*GENERATE, "good.txt", "-tp", "8"], "tensor_parallel_size above 1 needs vLLM"),
        ([*GENERATE, "good.txt", "--enforce-eager"], "does not take --enforce-eager"),
        (["compile", "--only", "nothing"], "no kernel's name has 'nothing'"),
        (["compile", "--jobs", "0"], "--jobs must be"),
        (["compile"], "cannot write to good.txt/cache"),
    ],
)
def test_a_mistake_gets_a_message(arguments, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DSA_CACHE_DIR", "good.txt/cache")
    Path("good.txt").write_text("hello\n")
    Path("bad.jsonl").write_text('{"prompt": "a"}\n{"prompt"\n')
    assert main(arguments) == 2
    out, err = capfd.readouterr()
    assert out == "" and message in err
    assert Path("good.txt").read_text() == "hello\n"


def test_a_command_without_an_engine_takes_no_unknown_flags(capfd):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "--tensor-parallel-size", "8"])
    assert "unrecognized arguments" in capfd.readouterr().err


def test_compile_fills_the_cache_once(tmp_path, monkeypatch, capfd):
    pytest.importorskip("cutlass")
    monkeypatch.setenv("DSA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = ["compile", "--only", "attention_forward_combine"]
    assert main([*command, "--list"]) == 0
    listed = capfd.readouterr().out.splitlines()
    assert listed and all(line.startswith("missing") for line in listed)
    assert main(command) == 0
    assert capfd.readouterr().out.startswith(f"{len(listed)} compiled")
    assert main(command) == 0
    assert f"{len(listed)} already cached" in capfd.readouterr().out


def test_doctor_says_what_runs_and_why(monkeypatch, capfd):
    main(["doctor"])
    assert "reference, because DSA_IMPLEMENTATION asks for it" in capfd.readouterr().out
    monkeypatch.setenv("DSA_IMPLEMENTATION", "fastest")
    assert main(["doctor"]) == 1
    assert "FAULT: DSA_IMPLEMENTATION is 'fastest'" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("script", "expected"),
    [("operators.py", "kept 2048 of 5000 keys"), ("offline_generation.py", "-> ' 40721.' (stop)")],
)
def test_examples_run_as_they_are(script, expected, monkeypatch, capfd):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)  # vLLM has tests of its own
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_path(os.fspath(EXAMPLES / script), run_name="__main__")
    assert expected in capfd.readouterr().out
