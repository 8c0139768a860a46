"""Inductor is a peer: its lowering, scheduling and code generators are never called."""

import ast
import cProfile
import importlib
import pstats
import re
from pathlib import Path

import torch
from attention_support import block_mask, causal
from random_programs import affine

import subgraph_lower

# torch's front end uses Inductor's configuration, caches and logging, whatever the backend.
COMPILER_PARTS = re.compile(
    r"_inductor/(codegen/.*|kernel/.*|fx_passes/.*|(subgraph_)?lowering|decomposition|graph|ir"
    r"|loop_body|scheduler|compile_fx|cpp_builder|async_compile|select_algorithm)\.py$"
)
# Two helpers there are used by torch's own definition of the operators, under any backend.
FRONT_END = re.compile(r"dedupe_symint_uses\.py: |ir\.py: (get_fill_order|<genexpr>)$")


def calls_into_inductor(work):
    for name in ("compile_fx", "lowering", "scheduler", "codegen.cpp", "codegen.triton"):
        importlib.import_module(f"torch._inductor.{name}")  # Importing runs their decorators.
    with cProfile.Profile() as profile:
        work()
    called = pstats.Stats(profile).stats
    found = (f"{file}: {name}" for file, _, name in called if COMPILER_PARTS.search(file))
    return sorted(call for call in found if not FRONT_END.search(call))


def test_training_calls_none_of_it():
    x = torch.randn(1, 2, 40, 8, requires_grad=True)
    mask = block_mask(causal, x, x)

    def model(x):
        h = subgraph_lower.associative_scan(affine, (x.sigmoid(), x), 2)[1]
        h = subgraph_lower.flex_attention(h, h, x, lambda s, b, h, i, j: s.tanh(), mask)
        return torch.nn.functional.layer_norm(h @ h.mT, (40,)).softmax(-1)[..., 0].sum()

    step = lambda: torch.compile(model, backend="subgraph_lower", fullgraph=True)(x).backward()
    assert calls_into_inductor(step) == []
    assert x.grad is not None


def test_a_call_would_be_noticed():
    from torch._inductor import ir

    assert calls_into_inductor(lambda: ir.FlexibleLayout.contiguous_strides([2, 3]))


def test_one_module_alone_names_it():
    for path in Path(subgraph_lower.__file__).parent.rglob("*.py"):
        if path.match("compat/inductor.py"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            names = [getattr(node, field, None) for field in ("module", "name", "attr")]
            assert not any("_inductor" in name for name in names if isinstance(name, str)), path
