"""Random sequences of calls to one compiled model. Between two, something changes.

A shortcut that remembers too much gives the old answer. Only public names are used, so that the
sequences run on any release.
"""

import contextlib
import copy
import random

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters


@torch.library.custom_op("random_calls::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


class Model(nn.Module):
    def __init__(self, width, has_custom_operator):
        super().__init__()
        self.first, self.norm = nn.Linear(24, width, bias=False), nn.BatchNorm1d(width)
        self.gain, self.has_custom_operator = nn.Parameter(torch.randn(width)), has_custom_operator

    def forward(self, x, target):
        y = self.norm(self.first(x)).tanh() * self.gain.softmax(0) - target.detach()
        return halve(y) if self.has_custom_operator else y


class CallSequence:
    """Each method whose name starts with `change_` is something that a user does between calls."""

    def __init__(self, seed):
        self.random, self.history = random.Random(seed), [f"seed {seed}"]
        torch.manual_seed(seed)
        self.width = self.random.choice([7, 16, 48])
        self.model = Model(self.width, self.random.random() < 0.3).eval()
        self.options = {"freezing": self.random.random() < 0.8}
        self.vector = parameters_to_vector(self.model.parameters()).detach()
        vector_to_parameters(self.vector, self.model.parameters())
        self.mode = torch.no_grad
        self.change_the_derivative()

    def run(self, length):
        changes = [name for name in dir(self) if name.startswith("change_")]
        for _ in range(length):
            self.check_a_call()
            self.history.append(name := self.random.choice(changes))
            with torch.no_grad():
                getattr(self, name)()
        self.check_a_call()

    def check_a_call(self):
        x, teacher = torch.randn(6, 24), torch.randn(self.width, requires_grad=True)

        def outcome(run, model):
            with self.mode():
                y = run(x, teacher * 2)
            wanted = [teacher, *model.parameters()]
            loss = y.sin().sum()
            found = y.requires_grad and torch.autograd.grad(loss, wanted, allow_unused=True)
            return y, found, list(model.buffers())

        twin = copy.deepcopy(self.model)
        got, expected = outcome(self.compiled, self.model), outcome(twin, twin)
        message = lambda text: f"{text}\nafter {', '.join(self.history)}"
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-3, msg=message)

    def weight(self):
        return self.random.choice(list(self.model.parameters()))

    def change_in_place(self):
        self.weight()[0] += 1

    def change_through_data(self):
        self.weight().data.mul_(-0.8)

    def change_through_numpy(self):
        self.weight().detach().numpy()[1:] *= 0.5

    def change_the_data(self):
        weight = self.weight()
        weight.data = torch.randn_like(weight) / 4

    def change_by_an_optimizer(self):
        kind = self.random.choice([torch.optim.SGD, torch.optim.AdamW])
        for each in self.model.parameters():
            each.grad = torch.randn_like(each)
        kind(self.model.parameters(), 0.1, fused=self.random.random() < 0.7).step()

    def change_the_flat_vector(self):
        vector_to_parameters(self.vector.normal_(std=0.3), self.model.parameters())

    def change_by_loading(self):
        self.model.load_state_dict(Model(self.width, False).state_dict())

    def change_the_statistics(self):
        was_training = self.model.training
        self.model.norm.train()(torch.randn(9, self.width) * 3)
        self.model.train(was_training)

    def change_between_train_and_eval(self):
        self.model.train(not self.model.training)

    def change_the_grad_mode(self):
        modes = torch.no_grad, torch.inference_mode, contextlib.nullcontext, contextlib.nullcontext
        self.mode = self.random.choice([each for each in modes if each is not self.mode])

    def change_the_derivative(self):
        """And start again, as a new process would, with the same cache."""
        factor = self.random.random()
        halve.register_autograd(lambda ctx, gradient: gradient * factor)
        torch.compiler.reset()
        self.compiled = torch.compile(self.model, backend="subgraph_lower", options=self.options)
