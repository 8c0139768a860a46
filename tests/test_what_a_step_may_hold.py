"""Holds the two tables of docs/loops.md to the truth."""

import re
from pathlib import Path

import pytest
import torch

from subgraph_lower import lower, scan, while_loop

PAGE = (Path(__file__).parent.parent / "docs" / "loops.md").read_text(encoding="utf-8")
SCOPE = {"torch": torch, "F": torch.nn.functional, "scan": scan, "while_loop": while_loop}


def examples_under(heading):
    rows = PAGE.partition(f"| {heading} | For example |\n|---|---|\n")[2].partition("\n\n")[0]
    cells = (row.strip("| ").split(" | ") for row in rows.splitlines())
    return {kind: re.findall("`(.*?)`", examples) for kind, examples in cells}


def fallbacks_of(examples, target=None):
    """The carry needs each example, so that none can leave the loop."""
    terms = eval(f"lambda h, x, i, w: [{', '.join(examples)}]", SCOPE)

    def fn(xs, ids, w):
        step = lambda h, now: ((h + sum(y.sum() for y in terms(h, *now, w))).sin(), None)
        return scan(step, xs[0], (xs, ids))[0]

    args = torch.randn(5, 3, 4), torch.randint(4, [5]), torch.randn(4, 4)
    return [each.reason for each in lower(fn, *args, target=target).fallbacks]


FUSED, CALLED = examples_under("Kind"), examples_under("Needs ATen")


def test_the_tables_are_found():
    assert len(FUSED) > 10 and len(CALLED) > 3 and all((FUSED | CALLED).values())


@pytest.mark.parametrize("target", ["cpp", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", FUSED)
def test_it_stays_in_the_kernel(kind, target):
    assert fallbacks_of(FUSED[kind], target) == []


@pytest.mark.parametrize("example", [each for row in CALLED.values() for each in row])
def test_it_leaves_the_loop_to_python(example):
    assert any("runs in Python" in reason for reason in fallbacks_of([example]))
