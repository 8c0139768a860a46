"""Builds a saved library into a C program, and calls that like the function."""

import re
import subprocess

import torch
from process_support import run
from torch.utils._pytree import tree_leaves

import subgraph_lower

MAY_NEED = {"memcpy", "memmove", "memset", "_GLOBAL_OFFSET_TABLE_", "__stack_chk_fail"}
SANITIZED = "-O1", "-march=native", "-fsanitize=address"

# Its arguments are each tensor's bytes and then the sizes. Tensors go through stdin and stdout.
MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"
int main(int count, char **words) {
  long n[64];
  void *data[64];
  for (int i = 1; i < count; i++) n[i - 1] = atol(words[i]);
  for (int i = 0; i < TENSORS; i++)
    if (fread(data[i] = malloc(n[i]), 1, n[i], stdin) != (size_t)n[i]) return 2;
  size_t bytes = model_workspace_bytes(SIZES);
  void *workspace = memset(aligned_alloc(64, bytes), 0xff, bytes);
  int code = model(ARGUMENTS, workspace);
  if (code) fprintf(stderr, "code %d: %s", code, model_message(code));
  for (int i = 0; i < TENSORS; i++) fwrite(data[i], 1, n[i], stdout), free(data[i]);
  free(workspace);
  return 0;
}
"""


class ReturnCode(Exception):
    pass


class Library:
    def __init__(self, folder, function, *args, flags=("-O2", "-march=native"), **options):
        self.folder, self.function = folder, function
        self.cxx, self.runner = options.pop("cxx", "g++"), options.pop("runner", ())
        graph = subgraph_lower.lower(function, *args, **options)
        self.header = graph.save_library(folder, "model").read_text()
        self.source = (folder / "model.cpp").read_text()
        self.tensors = re.findall(r"\*(\w+),", self.header)
        self.sizes = re.findall(r"int64_t (\w+)_size(\d+), +//", self.header)
        self.build(*flags)

    def build(self, *flags):
        count, names = len(self.tensors), ["model.cpp", "model_weights.cpp"]
        sizes = [f"n[{count + number}]" for number in range(len(self.sizes))]
        arguments = [f"data[{number}]" for number in range(count)] + sizes
        words = {"TENSORS": count, "SIZES": ", ".join(sizes), "ARGUMENTS": ", ".join(arguments)}
        defined = "".join(f"#define {word} {text}\n" for word, text in words.items())
        (self.folder / "main.c").write_text(defined + MAIN)
        run(self.cxx, "-std=c++17", *flags, "-c", *names, cwd=self.folder)
        objects = [name.replace(".cpp", ".o") for name in names]
        run(self.cxx, *flags, *objects, "-x", "c", "main.c", "-o", "main", cwd=self.folder)

    def needs(self):
        """The symbols that it takes from elsewhere, beyond those that any C program has."""
        return set(run("nm", "-uj", self.folder / "model.o").split()) - MAY_NEED - {"model_weights"}

    def __call__(self, tensors, **environment):
        """The arguments and results, as they are afterwards."""
        shapes = {name: tensor.shape for name, tensor in zip(self.tensors, tensors, strict=True)}
        numbers = [x.nbytes for x in tensors] + [shapes[x][int(dim)] for x, dim in self.sizes]
        flat = (x.detach().clone(memory_format=torch.contiguous_format).flatten() for x in tensors)
        given = b"".join(x.view(torch.uint8).numpy().tobytes() for x in flat if x.numel())
        command = [*self.runner, self.folder / "main", *map(str, numbers)]
        done = subprocess.run(command, input=given, capture_output=True, env=environment)
        assert done.returncode == 0, done.stderr.decode()
        if done.stderr:
            raise ReturnCode(done.stderr.decode())
        pieces = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8)
        pieces = pieces.split([x.nbytes for x in tensors])
        return [piece.clone().view(x.dtype).view(x.shape) for piece, x in zip(pieces, tensors)]

    def check(self, *args, environment=(), **tolerances):
        """Results and updated arguments must be eager's. It updates the arguments."""
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        before = [x.clone() for x in tensors]
        with torch.no_grad():
            results = [x for x in tree_leaves(self.function(*args)) if x is not None]
        results = list(map(torch.as_tensor, results))
        got = self([*before, *(torch.full_like(x, 1) for x in results)], **dict(environment))
        torch.testing.assert_close(got, [*tensors, *results], equal_nan=True, **tolerances)
        return self
