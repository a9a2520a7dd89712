"""Prints the total, free and used MiB of the GPUs with these UUIDs, by both forms of NVML's query."""

import sys

import pynvml

pynvml.nvmlInit()
for uuid in sys.argv[1:]:
    for version in (None, pynvml.nvmlMemory_v2):
        memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid), version)
        print(memory.total >> 20, memory.free >> 20, memory.used >> 20)
