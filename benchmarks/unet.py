"""A training step of a small channels-last UNet in bf16, in eager and under `enable`."""

import statistics
import time
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import torch_tileops as tileops

from .host import Setting

WIDTHS = (320, 320), (320, 640), (640, 1280), (1280, 1280), (1920, 640), (960, 320)
"""Into each block, and out of it."""
IMAGES = 16, 4, 64, 64
ROUNDS, STEPS = 3, 4
TARGET = 0.64
"""Of eager's time."""


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.skip = nn.Conv2d(before, after, 1) if before != after else nn.Identity()
        self.steps = nn.Sequential()
        for width in (before, after):
            self.steps.extend(
                [nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, after, 3, 1, 1)]
            )

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.steps(x)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(4, 320, 3, 1, 1), nn.Conv2d(320, 4, 3, 1, 1)
        self.blocks = nn.ModuleList([Block(*widths) for widths in WIDTHS])

    def forward(self, x: Tensor) -> Tensor:
        fine = self.blocks[0](self.first(x))
        coarse = self.blocks[1](F.avg_pool2d(fine, 2))
        x = self.blocks[3](self.blocks[2](F.avg_pool2d(coarse, 2)))
        for block, skipped in ((self.blocks[4], coarse), (self.blocks[5], fine)):
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skipped], 1))
        return self.last(x)


def main() -> None:
    with torch.device("cuda"):
        model, x = UNet().bfloat16(), torch.randn(IMAGES, dtype=torch.bfloat16)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    x = x.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step_ms() -> float:
        start = time.perf_counter()
        F.mse_loss(model(x), x).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    times: tuple[list[float], ...] = [], []
    settings: list[Setting] = [nullcontext, tileops.enable]
    for _ in range(ROUNDS):
        for setting, own in zip(settings, times, strict=True):
            with setting():
                own += [step_ms() for _ in range(1 + STEPS)][1:]
    eager, ours = map(statistics.median, times)
    print(f"eager {eager:.1f} ms, enable() {ours:.1f} ms: {ours / eager:.2f}, target {TARGET}")


if __name__ == "__main__":
    main()
