"""PyTorch's side of the selftest."""

import statistics
import sys
import time

import torch
from protocol import say, serve

MIB = 1 << 20


def matrix() -> torch.Tensor:
    # Constant data draws little power, which keeps the clock from falling under a full load.
    return torch.ones(4096, 4096, dtype=torch.float16, device="cuda")


def version() -> None:
    if not torch.cuda.is_available():
        problem = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        sys.exit(f"PyTorch {torch.__version__} {problem}")
    say("version", version=str(torch.__version__))


def hold() -> None:
    square = matrix()
    torch.mm(square, square)
    torch.conv2d(torch.ones(8, 16, 64, 64, device="cuda"), torch.ones(16, 16, 3, 3, device="cuda"))
    torch.cuda.synchronize()
    say("hold", bytes=torch.cuda.memory_reserved())
    sys.stdin.read()


def fill() -> None:
    step, most = 64 * MIB, 3072 * MIB
    held: list[torch.Tensor] = []
    try:
        while len(held) * step < most:
            held.append(torch.empty(step, dtype=torch.uint8, device="cuda"))
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError" and "out of memory" not in str(error):
            raise
    say("fill", bytes=len(held) * step)


def graphs() -> None:
    counter, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    counter.add_(1)
    computes = counter.item() == 2  # an emulated GPU does not
    with torch.cuda.graph(graph):
        counter.add_(1)
        time.sleep(0.03)  # long enough for the interposer's sampler to wake
    for _ in range(100):
        graph.replay()
    if counter.item() != 102 and computes:
        sys.exit(f"100 replays counted from 2 to {counter.item()}")
    say("graphs", computes=computes)


def launches() -> None:
    counter, batch, costs = torch.ones(1, device="cuda"), 512, []
    for _ in range(50):
        began = time.monotonic_ns()
        for _ in range(batch):
            counter.add_(1)
        costs.append((time.monotonic_ns() - began) / batch)
        torch.cuda.synchronize()
    say("launches", ns=statistics.median(costs))


def load() -> None:
    square, product = matrix(), matrix()

    def burst() -> None:
        for _ in range(100):
            torch.mm(square, square, out=product)
        torch.cuda.synchronize()

    serve({"products": burst})


{command.__name__: command for command in (version, hold, fill, graphs, launches, load)}[sys.argv[1]]()
