"""Training with PyTorch: `train_torch.py MODEL...` measures speeds, and `train_torch.py recover` meets the cap."""

import math
import sys

import torch
from protocol import Step, say, serve
from torch import nn

CLASSES = 16


class Block(nn.Module):
    """A transformer's layer with one head."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.project = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(self.norm(tokens)).chunk(3, dim=-1)
        weights = (query @ key.transpose(1, 2) / math.sqrt(tokens.shape[-1])).softmax(dim=-1)
        tokens = tokens + weights @ value
        return tokens + self.feed(tokens)


def trainer(layers: list[nn.Module], shape: tuple[int, ...], dtype: torch.dtype) -> Step:
    model = nn.Sequential(*layers).to(device="cuda", dtype=dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    batch = torch.randn(shape, device="cuda", dtype=dtype)

    def step() -> None:
        optimizer.zero_grad()
        loss = model(batch).float().square().mean()
        loss.backward()
        optimizer.step()
        loss.detach().cpu()  # a copy to pageable memory is the hardest wait for the meter to see through

    return step


def mlp() -> Step:
    """Its kernels are so short that launching them is the cost."""
    layers = [layer for _ in range(6) for layer in (nn.Linear(256, 256), nn.ReLU())]
    return trainer([*layers, nn.Linear(256, CLASSES)], (64, 256), torch.float32)


def cnn() -> Step:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in (3, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 256, 1):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, CLASSES)]
    return trainer(layers, (128, 3, 64, 64), torch.float32)


def transformer() -> Step:
    """Its matrix products keep the GPU busy."""
    return trainer([*(Block(2048) for _ in range(4)), nn.Linear(2048, CLASSES)], (16, 512, 2048), torch.bfloat16)


def recover() -> None:
    size, held = 128 << 20, []
    try:
        while True:
            held.append(torch.zeros(size, dtype=torch.uint8, device="cuda"))
    except torch.cuda.OutOfMemoryError:
        filled = len(held) * size
    del held[len(held) // 2 :]
    step = mlp()
    for _ in range(3):
        step()
    say("recover", bytes=filled, total_bytes=torch.cuda.get_device_properties(0).total_memory)


if sys.argv[1:] == ["recover"]:
    recover()
else:
    models = {model.__name__: model for model in (mlp, cnn, transformer)}
    serve({name: models[name]() for name in sys.argv[1:]})
