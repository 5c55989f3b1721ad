import multiprocessing
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import manual
import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "client-lib/python/examples"
PROMPT = (
    "The lighthouse keeper climbed the stairs every evening at six, lit the lamp, wrote the weather into his book, and "
    "watched the ships go by. One night in November, when the fog was thicker than he had ever seen it, he heard"
)


# The examples' processes are forked from one that has spent the seconds that these imports take.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "torch._dynamo", "transformers.models.gpt2.modeling_gpt2"])


def run_as_main(words, environment, output):
    os.environ.update(environment)
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), 1)
    sys.argv = [str(EXAMPLES / words[0]), *words[1:]]
    runpy.run_path(sys.argv[0], run_name="__main__")


@pytest.fixture
def start(tmp_path):
    processes = []

    def start(*words, **environment):
        output = tmp_path / str(len(processes))
        process = PROCESSES.Process(target=run_as_main, args=(words, environment, output))
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
            process.start()
        processes.append(process)
        return process, output

    yield start
    for process in processes:
        process.kill()


def output_of(started):
    process, output = started
    process.join(280)
    assert process.exitcode == 0, output.read_text()
    return output.read_text()


@pytest.mark.parametrize("block", manual.blocks("python run"), ids=str)
def test_runs_from_the_manual(block, daemons, monkeypatch, capsys):
    """With a daemon, and as the only rank of a launcher."""
    monkeypatch.setenv("GPURDMA_SOCKET", daemons[0].socket)
    alone = iter([(torch.distributed.HashStore(), 0, 1)])
    monkeypatch.setattr(torch.distributed.distributed_c10d, "rendezvous", lambda *_, **__: alone)
    exec(compile("\n" * block.line + block.text, block.page, "exec"), {"__name__": "__main__"})
    assert capsys.readouterr().out == (manual.output_after(block) or "")


def test_decoding_from_a_pulled_kv_cache_gives_the_same_tokens(daemons, start):
    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as problem:
        pytest.skip(f"distilbert/distilgpt2 cannot be downloaded: {type(problem).__name__}")
    prefill = start("kv_cache.py", "prefill", "--requests", "1", GPURDMA_SOCKET=daemons[0].socket)
    words = ("decode", daemons[0].address, PROMPT, "--check")
    output = output_of(start("kv_cache.py", *words, GPURDMA_SOCKET=daemons[1].socket))
    output_of(prefill)
    assert re.search(r"pulled [34] pages of 6 layers, \d+ bytes, by .*tcp", output), output
    assert "one process generates the same 20 tokens" in output


def test_no_worker_uses_mixed_weights(start):
    output = output_of(start("weight_sync.py", "12"))
    assert output.count("from 12 versions, 0 from mixed weights") == 3, output
