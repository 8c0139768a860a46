"""From `torch.compile` to ATen graphs: the entry point, our operators, and what autograd sees."""
