"""Trains a small GPT, written in plain `torch.nn`, on the bytes of a text file.

The model knows nothing of torch-tileops. `--way` picks the one line that brings the ops in:

    python examples/train_gpt.py --way enable
"""

import argparse
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_tileops as tileops

HEAD_WIDTH = 32


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.tokens(tokens) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a small GPT on the bytes of a text file.")
    parser.add_argument("--way", choices=["eager", "enable", "backend", "patch"], default="enable")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="by default, this file")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--width", type=int, default=384, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--vocabulary", type=int, default=50257, help="at least 256")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = GPT(options.vocabulary, options.length, options.width, options.layers).to(device)

    if options.way == "enable":
        tileops.enable()
    elif options.way == "backend":
        model.compile(backend=tileops.backend)
    elif options.way == "patch":
        print(tileops.patch(model))

    text = torch.tensor(list(options.text.read_bytes()), device=device)
    windows = text.unfold(0, options.length + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(1, options.steps + 1):
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (options.batch,))]
        with torch.autocast(device, torch.bfloat16):
            loss = model(batch[:, :-1], batch[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, options.steps) or step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}, {time.perf_counter() - start:.4f} s")
    print(f"{tileops.stats().launches} launches of tileops kernels")


if __name__ == "__main__":
    main()
