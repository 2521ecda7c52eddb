"""Trains a small language model with a GRPO-style objective, or by distillation from a larger one.

Each objective is a few lines of plain PyTorch. Under `tileops.fuse` it never holds all the logits.
The script checks the fused loss and its gradients against the plain function's as it goes:

    python examples/train_heads.py --objective grpo
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_tileops as tileops

TEMPERATURE, CLIP, ENTROPY_BONUS = 0.9, 0.2, 0.01
GROUP = 16
"""So many answers are drawn for each prompt."""


def log_probability(hidden: Tensor, head: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """That of each chosen token, and the entropy of its distribution."""
    log_p = (F.linear(hidden, head).float() / TEMPERATURE).log_softmax(-1)
    return log_p.gather(-1, chosen[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)


def grpo(hidden: Tensor, head: Tensor, chosen: Tensor, old: Tensor, advantage: Tensor) -> Tensor:
    new, entropy = log_probability(hidden, head, chosen)
    ratio = (new - old).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return -(gain + ENTROPY_BONUS * entropy).mean()


def distill(hidden: Tensor, head: Tensor, teacher_hidden: Tensor, teacher_head: Tensor) -> Tensor:
    log_p = F.linear(hidden, head).float().log_softmax(-1)
    log_q = F.linear(teacher_hidden, teacher_head).float().log_softmax(-1)
    return (log_q.exp() * (log_q - log_p)).sum(-1).mean()


class Model(nn.Module):
    """Predicts a token from the one before it."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(vocabulary, width), nn.Linear(width, width))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The two factors of the logits."""
        return self.body(tokens).bfloat16(), self.head.weight.bfloat16()


def rollouts(model: Model, prompts: Tensor) -> Iterator[tuple[float, tuple[Any, ...]]]:
    """The share of answers that miss, and the objective's arguments. Even tokens are rewarded."""
    prompts = prompts[:, None].expand(-1, GROUP)
    while True:
        with torch.no_grad():
            factors = model(prompts)
            chosen = tileops.sample(F.linear(*factors), temperature=TEMPERATURE)
            old, _ = tileops.fuse(log_probability)(*factors, chosen)
        reward = (chosen % 2 == 0).float()
        advantage = (reward - reward.mean(1, True)) / (reward.std(1, keepdim=True) + 1e-4)
        for _ in range(2):
            yield 1 - reward.mean().item(), (*model(prompts), chosen, old, advantage)


def lessons(model: Model, prompts: Tensor) -> Iterator[tuple[None, tuple[Any, ...]]]:
    with torch.no_grad(), prompts.device:
        taught = Model(model.head.out_features, 2 * model.head.in_features)(prompts)
    while True:
        yield None, (*model(prompts), 4 * taught[0], taught[1])


def check(fused: Callable[..., Tensor], plain: Callable[..., Tensor], *args: Tensor) -> None:
    losses = [function(*args) for function in (fused, plain)]
    torch.testing.assert_close(*losses, rtol=1e-2, atol=1e-3)
    for ours, expected in zip(*[torch.autograd.grad(y, args[:2]) for y in losses], strict=True):
        assert (ours - expected).norm() <= 0.02 * expected.norm()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small model through a fused head.")
    parser.add_argument("--objective", choices=["grpo", "distill"], default="grpo")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--vocabulary", type=int, default=32000)
    options = parser.parse_args()

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = Model(options.vocabulary, options.width)
        prompts = torch.randint(options.vocabulary, (options.prompts,))
    objective: Any = grpo if options.objective == "grpo" else distill
    batches = (rollouts if objective is grpo else lessons)(model, prompts)
    fused, optimizer = tileops.fuse(objective), torch.optim.Adam(model.parameters(), 1e-2)
    for step, (missed, args) in zip(range(1, options.steps + 1), batches, strict=False):
        is_reported = step in (1, options.steps) or step % 10 == 0
        if is_reported:
            check(fused, objective, *args)
        loss = fused(*args)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if is_reported:
            figure = f"loss {loss.item():.4f}" if missed is None else f"missed {missed:.4f}"
            print(f"step {step}: {figure}, and the plain function agrees")
    print(tileops.explain(fused, *args, arch="sm_90"))


if __name__ == "__main__":
    main()
