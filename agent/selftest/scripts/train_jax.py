"""Training with JAX: `train_jax.py MODEL...` measures speeds, and `version` or `memory` says what JAX finds."""

import math
import sys

import jax
import jax.numpy as jnp
from protocol import Step, say, serve

# A layer's width, and the batch. The narrow model's cost is in its launches, and the wide one's on the GPU.
MODELS = {"narrow": (256, 64), "wide": (4096, 8192)}


def loss_of(weights: list[jax.Array], batch: jax.Array) -> jax.Array:
    for layer in weights:
        batch = jnp.tanh(batch @ layer)
    return jnp.mean(jnp.square(batch))


@jax.jit
def descend(weights: list[jax.Array], batch: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    loss, slopes = jax.value_and_grad(loss_of)(weights, batch)
    return [layer - 1e-3 * slope for layer, slope in zip(weights, slopes, strict=True)], loss


def trainer(width: int, rows: int) -> Step:
    key = jax.random.PRNGKey(0)
    weights = [jax.random.normal(key, (width, width)) / math.sqrt(width)] * 4
    batch = jax.random.normal(key, (rows, width))

    def step() -> None:
        weights[:], loss = descend(weights, batch)
        float(loss)  # it waits for the GPU

    return step


device = jax.devices()[0]
if device.platform != "gpu":
    sys.exit(f"JAX {jax.__version__} finds no GPU")
if sys.argv[1:] == ["version"]:
    say("version", version=jax.__version__)
elif sys.argv[1:] == ["memory"]:
    jnp.ones(1024).sum().block_until_ready()
    say("memory", bytes=device.memory_stats()["bytes_limit"])
else:
    serve({name: trainer(*MODELS[name]) for name in sys.argv[1:]})
