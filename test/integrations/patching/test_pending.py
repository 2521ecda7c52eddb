"""Whatever a model does with its pending logits, it gets what it would of the tensor."""

import pytest
import torch
from integrations.patching.models import ops_of
from torch.nn import functional as F

from torch_tileops.integrations.patching.pending import Pending

MASK = torch.tensor([[True, False, True], [True, True, False]])
FUSED = {
    "plain": lambda y: y,
    "scaled": lambda y: 3 * y / 0.5,
    "capped": lambda y: torch.tanh(y * 4 / 2).float() * 2,
    "only tanh": lambda y: y.tanh(),
    "biased": lambda y: (y + torch.arange(7.0)[None]) * 2,
    "shifted": lambda y: y[..., :-1, :].contiguous(),
    "sliced": lambda y: y[:, 1:],
    "masked": lambda y: y[MASK],
    "cast": lambda y: y.to(torch.float64).to(dtype=torch.float32),
}


def written_through_a_view(y):
    y[:, 1:].mul_(3)
    return y


def written_under_a_view(y):
    view = y[:, 1:]
    y[..., 2] = -5
    return view


def written_after_a_copy(y):
    copied = y * 2
    y[..., 2] = -5
    return copied + y


COMPUTED = {
    "fewer classes": lambda y: y[..., :5],
    "classes by position": lambda y: y[:, :, 1:6],
    "capped twice": lambda y: y.tanh().tanh(),
    "negated": lambda y: y * -1,
    "times a tensor": lambda y: y * torch.arange(7.0),
    "bias after a scale": lambda y: y * 2 + torch.arange(7.0),
    "a function": lambda y: torch.cat([y, 1 - y]),
    "a method": lambda y: y.transpose(0, 1),
    "through a view": written_through_a_view,
    "under a view": written_under_a_view,
    "after a copy": written_after_a_copy,
}


@pytest.mark.parametrize("name", FUSED | COMPUTED)
def test_the_loss_and_its_gradients_are_those_of_the_tensor(name):
    head, hidden = torch.nn.Linear(4, 7), torch.randn(2, 3, 4, requires_grad=True)

    def results(logits):
        logits = (FUSED | COMPUTED)[name](logits)
        logits = logits.reshape(-1, logits.size(-1))
        loss = F.cross_entropy(logits, torch.arange(logits.shape[0]) % 5, label_smoothing=0.1)
        return loss, *torch.autograd.grad(loss, [hidden, *head.parameters()])

    torch.testing.assert_close(results(Pending(hidden, head)), results(head(hidden)))
    assert ("linear_cross_entropy" in ops_of(results, Pending(hidden, head))) == (name in FUSED)
