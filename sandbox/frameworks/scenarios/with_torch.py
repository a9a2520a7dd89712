"""What PyTorch programs do that a share must bear. PYTORCH_ALLOC_CONF chooses the allocator.

No scenario depends on a kernel's results, so each runs alike on the emulated GPU and on a real one.
"""

import sys
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier

import torch
from scenario import MIB, require, run_chosen, say
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, TensorDataset

PIECE = 128 * MIB
WORKERS = 3


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda")


def train(model: nn.Module, batch: torch.Tensor, steps: int = 2) -> None:
    optimiser = torch.optim.AdamW(model.cuda().parameters())
    for _ in range(steps):
        output = model(batch)
        (output[0] if isinstance(output, tuple) else output).float().square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
    torch.cuda.synchronize()


def device() -> None:
    properties = torch.cuda.get_device_properties(0)
    free, total = torch.cuda.mem_get_info()
    require(properties.total_memory == total, f"the device has {properties.total_memory} bytes, or {total}")
    say(event="device", gpus=torch.cuda.device_count(), total_bytes=total, free_bytes=free)


def layers() -> None:
    pictures, words = random(8, 3, 32, 32), random(4, 32, 128)
    for mixed in (False, True):
        with torch.autocast("cuda", torch.float16, enabled=mixed, cache_enabled=False):
            train(nn.Sequential(nn.Linear(128, 64), nn.GELU(), nn.Dropout(), nn.LayerNorm(64)), words)
            train(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1)), pictures)
            train(nn.TransformerEncoderLayer(128, 2, batch_first=True), words)
    train(nn.LSTM(128, 32, num_layers=2, bidirectional=True, proj_size=16), words)
    train(nn.Embedding(100, 16), torch.randint(100, (64, 64), device="cuda"))
    heads = random(2, 4, 128, 64).half().requires_grad_()
    for backend in (SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(backend):
            nn.functional.scaled_dot_product_attention(heads, heads, heads).sum().backward()
    words[words > 0].lgamma()  # a size that the GPU decides, and a kernel that is compiled on the spot
    torch.fft.rfft(words)
    torch.cuda.synchronize()
    say(event="layers")


def fill() -> list[torch.Tensor]:
    """Takes memory until PyTorch raises OutOfMemoryError. Any other error ends the program."""
    held: list[torch.Tensor] = []
    try:
        while True:
            held.append(torch.zeros(PIECE, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        return held


def cap() -> None:
    model, batch = nn.Linear(1024, 1024), random(64, 1024)
    train(model, batch)
    for _ in range(2):
        say(event="full", held_bytes=len(fill()) * PIECE, total_bytes=torch.cuda.mem_get_info()[1])
        train(model, batch)  # with the cache still full
    torch.cuda.empty_cache()
    say(event="emptied", free_bytes=torch.cuda.mem_get_info()[0])


def graphs() -> None:
    model, batch, side = nn.Linear(2048, 2048).cuda(), random(2048, 2048), torch.cuda.Stream()
    optimiser, graph = torch.optim.Adam(model.parameters(), capturable=True), torch.cuda.CUDAGraph()

    def step() -> None:
        model(batch).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            batch.mul_(1)
        torch.cuda.current_stream().wait_stream(side)
        step()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(100):
        graph.replay()
    end.record()
    end.synchronize()
    say(event="graphs", seconds=start.elapsed_time(end) / 1000)


def loaders() -> None:
    """The GPU is in use before the workers start, as it is from the second epoch of any training."""
    model, rows = nn.Linear(64, 8).cuda(), TensorDataset(torch.randn(256, 64))
    for method in ("fork", "spawn"):
        batches = 0
        for (batch,) in DataLoader(rows, 32, num_workers=2, pin_memory=True, multiprocessing_context=method):
            require(batch.is_pinned(), "a batch is not in pinned memory")
            train(model, batch.cuda(non_blocking=True), steps=1)
            batches += 1
        say(event=method, batches=batches)


def worker(_: int, together: Barrier, tensors: "SimpleQueue[torch.Tensor]") -> None:
    shared = tensors.get()
    train(nn.Linear(shared.shape[1], 8), shared)
    together.wait()
    held = fill()
    say(event="full", held_bytes=len(held) * PIECE)
    together.wait()


def processes() -> None:
    """Several processes use one tensor of their parent's, and then compete for all the memory there is."""
    context, shared = torch.multiprocessing.get_context("spawn"), random(1024, 1024)
    together, tensors = context.Barrier(WORKERS), context.SimpleQueue()
    for _ in range(WORKERS):
        tensors.put(shared)
    torch.multiprocessing.spawn(worker, (together, tensors), WORKERS)
    say(event="alone", held_bytes=len(fill()) * PIECE)


def distributed() -> None:
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    train(nn.parallel.DistributedDataParallel(nn.Linear(64, 8).cuda()), random(32, 64), steps=3)
    torch.distributed.destroy_process_group()
    say(event="distributed")


def compiled() -> None:
    train(torch.compile(nn.Sequential(nn.Linear(64, 64), nn.GELU())), random(32, 64))
    say(event="compiled")


def leave() -> None:
    """Exits with status 3 while it holds memory and has work queued."""
    square = random(8192, 8192)
    for _ in range(10):
        square @ square
    say(event="leaving")
    sys.exit(3)


if __name__ == "__main__":
    require(torch.cuda.is_available(), "PyTorch finds no GPU")
    run_chosen(device, layers, cap, graphs, loaders, processes, distributed, compiled, leave)
