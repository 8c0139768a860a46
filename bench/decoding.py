"""Time for each decoded token of SmolLM2-135M, beside the time that reading its weights takes.

pip install '.[bench]' torchao
python bench/decoding.py
"""

import argparse
import functools

import measure
import torch
import transformers
from models import load
from torchao.quantization import Int8WeightOnlyConfig, quantize_

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHED_TOKENS = 64


def one_token(network):
    """Each call decodes the same token, from a cache that is half full."""
    cache = transformers.StaticCache(config=network.config, max_cache_len=2 * CACHED_TOKENS)
    network(torch.randint(40_000, (1, CACHED_TOKENS)), past_key_values=cache)
    token = torch.tensor([[7]])

    def step(forward):
        for layer in cache.layers:
            layer.cumulative_length.fill_(CACHED_TOKENS)
        return forward(token, past_key_values=cache).logits

    return step


def compare(name, dtype, bytes_per_weight):
    torch.compiler.reset()
    network = load("AutoModelForCausalLM", MODEL, trains=False).to(dtype)
    size = network.num_parameters() * bytes_per_weight
    if bytes_per_weight == 1:  # The head is tied to the embedding, and is quantized as a copy.
        network.lm_head.weight = torch.nn.Parameter(network.lm_head.weight.clone(), False)
        quantize_(network, Int8WeightOnlyConfig())
    step = one_token(network)
    compiled = torch.compile(network, backend="subgraph_lower", options={"freezing": True})
    runs = {"eager": functools.partial(step, network), "ours": functools.partial(step, compiled)}
    first = measure.seconds(runs["ours"])
    got, want = (runs[who]().float() for who in ("ours", "eager"))
    if not (got - want).norm() < (1e-4 if dtype == torch.float32 else 1e-1) * want.norm():
        raise ValueError(f"with {name} weights, the logits differ from eager's")
    times = measure.race(runs, 9, 0.3)
    reading = measure.best_seconds(torch.ones(size // 4).sum, 20)
    cells = (f"{1e3 * each:.1f}" for each in (*times.values(), reading))
    return name, f"{first:.0f}", *cells


def main():
    argparse.ArgumentParser(description=__doc__.partition("\n")[0]).parse_args()
    print("| Weights | First token, s | eager, ms | subgraph_lower, ms | Reading them, ms |")
    print("|---|--:|--:|--:|--:|")
    kinds = (
        ("float32", torch.float32, 4),
        ("bfloat16", torch.bfloat16, 2),
        ("int8", torch.float32, 1),
    )
    with torch.no_grad():
        for kind in kinds:
            print("|", " | ".join(compare(*kind)), "|", flush=True)


if __name__ == "__main__":
    main()
