"""JAX finds its GPU, takes its usual part of the share, trains, and survives a request for too much."""

import jax
import jax.numpy as jnp
from scenario import require, run_chosen, say


def pool_bytes() -> int:
    return int(jax.devices()[0].memory_stats()["bytes_limit"])


def device() -> None:
    say(event="device", gpus=jax.device_count(), pool_bytes=pool_bytes())


def loss_of(weights: list[jax.Array], batch: jax.Array) -> jax.Array:
    for layer in weights:
        batch = jnp.tanh(batch @ layer)
    return jnp.mean(jnp.square(batch))


@jax.jit
def descend(weights: list[jax.Array], batch: jax.Array) -> list[jax.Array]:
    return [layer - 1e-3 * slope for layer, slope in zip(weights, jax.grad(loss_of)(weights, batch), strict=True)]


def train() -> None:
    weights, batch = [jnp.full((1024, 1024), 1e-3)] * 3, jnp.ones((1024, 1024))
    for _ in range(20):
        weights = descend(weights, batch)
    jax.block_until_ready(weights)
    say(event="trained")


def cap() -> None:
    try:
        jnp.zeros((pool_bytes() // 1024, 2048), jnp.uint8).block_until_ready()
    except (RuntimeError, ValueError) as error:  # the type depends on the version
        require("RESOURCE_EXHAUSTED" in str(error), str(error))
        say(event="full")


if __name__ == "__main__":
    require(jax.default_backend() == "gpu", "JAX finds no GPU")
    run_chosen(device, train, cap)
