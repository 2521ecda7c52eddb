"""A small UNet of residual blocks, as diffusion models have them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTHS = (320, 320), (320, 640), (640, 1280), (1280, 1280), (1920, 640), (960, 320)
"""Into each block, and out of it."""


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
