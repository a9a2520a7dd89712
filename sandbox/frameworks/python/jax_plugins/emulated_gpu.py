"""A JAX plugin that makes JAX try CUDA, which it otherwise does only where /dev has NVIDIA's files."""

from jax._src import hardware_utils


def initialize() -> None:
    hardware_utils.has_visible_nvidia_gpu = lambda: True
