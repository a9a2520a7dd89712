"""An ordinary PyTorch training script: a small convolutional network on random pictures, in mixed precision."""

import argparse
import time

import torch
from scenario import say
from torch import nn

CLASSES = 10


def network(width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in (3, width, width):
        layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="how long to train")
    parser.add_argument("--batch", type=int, default=128, help="pictures in a step")
    parser.add_argument("--width", type=int, default=256, help="channels in a layer")
    parser.add_argument("--pause", type=float, default=0, help="seconds of waiting for input in each step")
    options = parser.parse_args()

    model = network(options.width).cuda()
    optimiser, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
    pictures = torch.randn(options.batch, 3, 64, 64, device="cuda")
    labels = torch.randint(CLASSES, (options.batch,), device="cuda")

    def step() -> float:
        with torch.autocast("cuda"):
            loss = nn.functional.cross_entropy(model(pictures), labels)
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        return float(loss.item())

    step()
    say(event="training", total_bytes=torch.cuda.mem_get_info()[1])
    steps, began = 0, time.monotonic()
    while time.monotonic() < began + options.seconds:
        time.sleep(options.pause)
        step()
        steps += 1
    say(event="trained", steps=steps, held_bytes=torch.cuda.max_memory_reserved())


if __name__ == "__main__":
    main()
