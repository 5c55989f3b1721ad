"""Disaggregated inference: one process computes a prompt's KV cache, and another pulls its pages and generates.

    python kv_cache.py prefill
    python kv_cache.py decode HOST:PORT "A prompt" --check     # with the address of the prefill node's daemon

Each uses the daemon that $GPURDMA_SOCKET names. They need PyTorch and transformers."""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import gpurdma

PAGE_TOKENS = 16
REQUEST, REPLY, DONE = 1, 2, 3
PATIENCE = 300  # seconds


class Pool:
    """For each layer, pages of keys and values. A sequence has the same pages in every layer."""

    def __init__(self, client: gpurdma.Client, model: Any) -> None:
        config, self.device = model.config, model.device
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        self.shape = (config.max_position_embeddings // PAGE_TOKENS + 1, PAGE_TOKENS, 2, heads, width)
        self.regions = [client.alloc(self.shape, model.dtype, self.device) for _ in range(config.num_hidden_layers)]
        self.layers = [region.torch() for region in self.regions]

    def take(self, tokens: int) -> torch.Tensor:
        """Scattered pages, as a busy server's are."""
        return torch.randperm(self.shape[0])[: -(-tokens // PAGE_TOKENS)]

    def _slots(self, pages: torch.Tensor, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        positions = torch.arange(tokens)
        return pages[positions // PAGE_TOKENS], positions % PAGE_TOKENS

    def store(self, pages: torch.Tensor, cache: Any) -> None:
        slots = self._slots(pages, cache.get_seq_length())
        for layer, cached in zip(self.layers, cache.layers):
            layer[slots] = torch.cat([cached.keys, cached.values]).permute(2, 0, 1, 3)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def load(self, pages: torch.Tensor, tokens: int) -> Any:
        cache = DynamicCache()
        for index, layer in enumerate(self.layers):
            keys, values = layer[self._slots(pages, tokens)].permute(1, 2, 0, 3).split(1)
            cache.update(keys, values, index)
        return cache


def prefill(client: gpurdma.Client, model: Any, requests: int | None) -> None:
    pool, endpoint = Pool(client, model), client.endpoint()
    token = client.share_set(pool.regions, "r")
    client.publish("prefill", endpoint)
    for _ in itertools.islice(itertools.count(), requests):
        payload, envelope = endpoint.recv_bytes(tag=REQUEST)
        prompt = json.loads(payload)
        output = model(torch.tensor([prompt], device=model.device), use_cache=True)
        pages, lease = pool.take(len(prompt)), client.open_lease()
        pool.store(pages, output.past_key_values)
        reply = {"token": token, "lease": lease, "pages": pages.tolist(), "first": int(output.logits[0, -1].argmax())}
        try:
            endpoint.send(envelope.peer, json.dumps(reply).encode(), REPLY).wait()
            endpoint.recv(bytearray(), envelope.peer, DONE, timeout=PATIENCE).wait()
        except gpurdma.Error as error:
            print(f"dropped a request: {error}", file=sys.stderr)
        client.close_lease(lease).wait()  # whatever became of the decoder, the pages may now be reused


def decode(client: gpurdma.Client, model: Any, address: str, prompt: list[int], count: int) -> list[int]:
    pool, endpoint = Pool(client, model), client.endpoint()
    server = client.lookup_endpoint(f"{address}/prefill", PATIENCE)
    endpoint.send(server, json.dumps(prompt).encode(), REQUEST).wait()
    reply = json.loads(endpoint.recv_bytes(server, REPLY, timeout=PATIENCE)[0])

    theirs = [region.view(pool.shape, model.dtype) for region in client.attach_set(reply["token"])]
    pages = pool.take(len(prompt))
    pull = gpurdma.Pages(pool.regions, pages).copy_from(gpurdma.Pages(theirs, reply["pages"]), lease=reply["lease"])
    result = pull.wait()
    endpoint.send(server, b"", DONE).wait()
    print(f"pulled {len(pages)} pages of {len(theirs)} layers, {result.nbytes} bytes, by {' > '.join(result.path)}")

    cache, tokens = pool.load(pages, len(prompt)), [reply["first"]]
    while len(tokens) < count and tokens[-1] != model.config.eos_token_id:
        output = model(torch.tensor([tokens[-1:]], device=model.device), past_key_values=cache, use_cache=True)
        tokens.append(int(output.logits[0, -1].argmax()))
    return tokens


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    roles = parser.add_subparsers(dest="role", required=True)
    roles.add_parser("prefill").add_argument("--requests", type=int, help="end after so many")
    decoder = roles.add_parser("decode")
    decoder.add_argument("address")
    decoder.add_argument("prompt")
    decoder.add_argument("--tokens", type=int, default=20)
    decoder.add_argument("--check", action="store_true", help="also generate in this process alone, and compare")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(arguments.device).eval()
    with gpurdma.Client() as client, torch.no_grad():
        if arguments.role == "prefill":
            prefill(client, model, arguments.requests)
            return
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        prompt = tokenizer.encode(arguments.prompt)
        if not 0 < len(prompt) <= (room := model.config.max_position_embeddings - arguments.tokens):
            sys.exit(f"the prompt has {len(prompt)} tokens; give from 1 to {room}")
        tokens = decode(client, model, arguments.address, prompt, arguments.tokens)
    print(arguments.prompt + tokenizer.decode(tokens))
    if arguments.check:
        ids = torch.tensor([prompt], device=model.device)
        alone = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=len(tokens), do_sample=False)
        if alone[0, len(prompt) :].tolist() != tokens:
            sys.exit(f"one process generates {tokenizer.decode(alone[0])!r} instead")
        print(f"one process generates the same {len(tokens)} tokens")


if __name__ == "__main__":
    main()
