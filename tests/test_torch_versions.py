"""Programs that torch traces differently from one version to the next."""

import pytest
import torch

SCATTERS = {
    "diagonal": lambda x, line: x.diagonal_scatter(line, 1),
    "select": lambda x, line: x.select_scatter(line, 1, -2),
    "slice": lambda x, line: x.slice_scatter(line[:, None], 1, 2, 3),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_a_scatter_into_an_expanded_tensor(name):
    """The gradient of a sum is expanded too."""

    def function(row, x, line):
        return SCATTERS[name](row.expand(4, 5), line), SCATTERS[name](x, line).sum()

    def outcome(run):
        scattered, total = run(*args)
        return scattered, scattered.stride(), torch.autograd.grad(total, args[1:])

    args = torch.randn(5), torch.randn(4, 5, requires_grad=True), torch.randn(4, requires_grad=True)
    compiled = torch.compile(function, backend="subgraph_lower", options={"strict": True})
    torch.testing.assert_close(outcome(compiled), outcome(function))
