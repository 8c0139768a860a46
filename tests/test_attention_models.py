"""Attention inside programs that were not written for this package."""

import pytest
import torch
from attention_support import block_mask, causal, compiled, dense, qkv
from torch.nn.attention.flex_attention import flex_attention

import subgraph_lower


def test_torchs_own_function_is_lowered_and_its_lax_check_is_made_good():
    torch.compiler.reset()
    q, k, v = qkv(1, 2, 40, 8, grad=False)
    mask, run = block_mask(causal, q, k), compiled(flex_attention, options={"strict": True})
    torch.testing.assert_close(run(q, k, v, block_mask=mask), dense(q, k, v, None, mask))
    with pytest.raises(Exception, match=r"length in key and value.*\[1, 2, 30, 8\]"):
        run(q, k, v[:, :, :30], block_mask=mask)


@pytest.mark.slow
def test_a_llama_trains_on_packed_documents():
    transformers = pytest.importorskip("transformers")
    torch.compiler.reset()
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 50, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(50, (1, 150))

    def gradients(run, lengths):
        positions = torch.cat([torch.arange(n) for n in lengths])[None]
        loss = run(tokens, position_ids=positions, labels=tokens, use_cache=False).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    packings = [(40, 3, 107), (140, 10)]
    model.set_attn_implementation("eager")
    want = [gradients(model, lengths) for lengths in packings]
    model.set_attn_implementation("flex_attention")
    with subgraph_lower.enable():
        run = torch.compile(model, backend="subgraph_lower")
        got = [gradients(run, lengths) for lengths in packings]
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-6)
