"""Seconds from `torch.compile` to the first result, each in a new process, imports left out.

The first program meets empty caches, as on a new machine. The others find caches that hold other
programs only. Then each runs again, cached. `aot_eager` generates no code, so it is the floor.

    python bench/first_result.py [PROGRAM ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile

from contenders import OURS, Contender
from measure import seconds
from models import MODELS
from programs import PROGRAMS

KNOWN = PROGRAMS | MODELS
DEFAULT = ["pointwise_geglu", "reduce_layer_norm_train", "attention_causal"]
# Inductor keeps its precompiled headers under TMPDIR.
CACHE_VARIABLES = "TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "SUBGRAPH_LOWER_CACHE_DIR"


def in_new_process(name, backend, cache):
    command = [sys.executable, "-W", "ignore", __file__, name, "--child", backend]
    environment = os.environ | dict.fromkeys(CACHE_VARIABLES, cache)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(f"{backend} failed on {name}: {done.stderr[-500:]}", file=sys.stderr)
        return "fails"
    return f"{float(done.stdout.split()[-1]):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("programs", nargs="*", default=DEFAULT)
    parser.add_argument("--backends", nargs="+", default=[OURS, "inductor", "aot_eager"])
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [name for name in args.programs if name not in KNOWN]:
        parser.error(f"there is no program {unknown[0]!r}. They are: {', '.join(KNOWN)}")
    if args.child:
        print(seconds(Contender(KNOWN[args.programs[0]], args.child, scale=1)))
        return
    print(f"| Program | Caches | {' | '.join(f'{each}, s' for each in args.backends)} |")
    print("|---|---|" + "--:|" * len(args.backends))
    with tempfile.TemporaryDirectory() as root:
        caches = {backend: tempfile.mkdtemp(dir=root) for backend in args.backends}
        for number, name in enumerate(args.programs):
            for state in ("new program" if number else "new machine", "cached"):
                cells = [in_new_process(name, *each) for each in caches.items()]
                print(f"| {name} | {state} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
