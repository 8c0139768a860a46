"""Counts the machine instructions that a compiled Triton kernel spends on each element."""

import math
import re
import subprocess
import tempfile

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/ +([^;]*);")
_PRODUCT = re.compile(r"\b[A-Z]+MMA\b")  # not HFMA2.MMA, which moves a constant
_BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)")


def instructions_per_element(binary):
    """In its inner loops together, or in all of it if it has no loop.

    An element is one of its largest tile, or of its first product. Loops with equal products are
    alternatives, such as attention's for full and partial blocks, and the shortest counts.
    """
    code, tile_ir = _disassembled(binary), binary.asm["ttir"]
    loops = _loops(code) if re.search(r"scf\.(for|while)", tile_ir) else []
    products = lambda loop: sum(bool(_PRODUCT.search(code[n])) for n in loop)
    is_inside = lambda a, b: a != b and b.start <= a.start and a.stop <= b.stop
    if multiplying := [loop for loop in loops if products(loop)]:
        inner = [a for a in multiplying if not any(is_inside(b, a) for b in multiplying)]
        usual = [loop for loop in inner if 2 * products(loop) > max(map(products, inner))]
        count = sum({products(x): len(x) for x in sorted(usual, key=len, reverse=True)}.values())
        shapes = re.findall(r"tt\.dot .*-> tensor<([\dx]+)x", tile_ir)[:1]
    else:
        outer = [a for a in loops if not any(is_inside(a, b) for b in loops)]
        count = sum(map(len, outer)) or len(code)
        shapes = re.findall(r"tensor<((?:\d+x)*\d+)x", tile_ir)
    tile = max((math.prod(map(int, shape.split("x"))) for shape in shapes), default=1)
    return count * 32 * binary.metadata.num_warps / tile


def _disassembled(binary):
    """Up to the last exit, after which come the rare paths of division and the like."""
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        text = subprocess.check_output(command, text=True)
    code = [instruction for _, instruction in _INSTRUCTION.findall(text)]
    return code[: 1 + max(n for n, each in enumerate(code) if "EXIT" in each)]


def _loops(code):
    """The range of instructions that each backward branch spans. Each takes 16 bytes."""
    branches = ((n, _BRANCH.search(each)) for n, each in enumerate(code))
    spans = (range(int(branch[1], 16) // 16, n + 1) for n, branch in branches if branch)
    return [span for span in spans if len(span) > 1]
