"""What building needs from the machine."""

import attention_support
import torch

import subgraph_lower
from subgraph_lower.codegen.cpp import INCLUDE_DIR
from subgraph_lower.runtime import compiler

# A compiler that sees our own folder of headers and no other.
WRAPPER = """#!/bin/sh
for argument; do
  case "$argument" in "-I{ours}") ;; -I* | -isystem*) exit 1 ;; esac
done
exec "{real}" -nostdinc "$@"
"""


def test_kernels_need_no_header_of_python_torch_or_the_system(tmp_path, monkeypatch):
    wrapper = tmp_path / "cxx"
    wrapper.write_text(WRAPPER.format(ours=INCLUDE_DIR, real=compiler.find().command[0]))
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    monkeypatch.setenv("SUBGRAPH_LOWER_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("CPATH", "CPLUS_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)

    def layer(attend, q, k, v):
        return attend(q.erfinv(), k.cumsum(2), v.softmax(-1), None, None)

    q, k, v = torch.rand(3, 1, 1, 20, 8)
    got = attention_support.compiled(layer)(subgraph_lower.flex_attention, q, k, v)
    torch.testing.assert_close(got, layer(attention_support.dense, q, k, v))
