import os
import re
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

EXAMPLES = Path(__file__).parents[2] / "client-lib/python/examples"
PROMPT = (
    "The lighthouse keeper climbed the stairs every evening at six, lit the lamp, wrote the weather into his book, and "
    "watched the ships go by. One night in November, when the fog was thicker than he had ever seen it, he heard"
)


def start(*words, **environment):
    command = [sys.executable, EXAMPLES / words[0], *words[1:]]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def output_of(process):
    try:
        output = process.communicate(timeout=280)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def test_decoding_from_a_pulled_kv_cache_gives_the_same_tokens(daemons):
    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as problem:
        pytest.skip(f"distilbert/distilgpt2 cannot be downloaded: {type(problem).__name__}")
    prefill = start("kv_cache.py", "prefill", "--requests", "1", GPURDMA_SOCKET=daemons[0].socket)
    try:
        words = ("decode", daemons[0].address, PROMPT, "--check")
        output = output_of(start("kv_cache.py", *words, GPURDMA_SOCKET=daemons[1].socket))
        output_of(prefill)
    finally:
        prefill.kill()
    assert re.search(r"pulled [34] pages of 6 layers, \d+ bytes, by .*tcp", output), output
    assert "one process generates the same 20 tokens" in output


def test_no_worker_uses_mixed_weights():
    output = output_of(start("weight_sync.py", "12"))
    assert output.count("from 12 versions, 0 from mixed weights") == 3, output
