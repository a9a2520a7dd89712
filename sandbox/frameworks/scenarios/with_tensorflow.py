"""TensorFlow finds its GPU, takes its usual part of the share, trains, and survives a request for too much."""

import tensorflow as tf
from scenario import require, run_chosen, say
from tensorflow.python.client import device_lib


def pool_bytes() -> int:
    return int(max(each.memory_limit for each in device_lib.list_local_devices() if each.device_type == "GPU"))


def device() -> None:
    say(event="device", gpus=len(tf.config.list_physical_devices("GPU")), pool_bytes=pool_bytes())


def train() -> None:
    layers = tf.keras.layers
    model = tf.keras.Sequential([layers.Conv2D(8, 3), layers.BatchNormalization(), layers.Flatten(), layers.Dense(10)])
    pictures = tf.ones((32, 16, 16, 3))
    for _ in range(5):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(pictures, training=True)))
        for weight, slope in zip(model.trainable_weights, tape.gradient(loss, model.trainable_weights), strict=True):
            weight.assign_sub(1e-3 * slope)
    require("GPU" in loss.device, f"the model ran on {loss.device}")
    loss.numpy()
    say(event="trained")


def cap() -> None:
    try:
        tf.ones((pool_bytes() // 1024, 512))
    except tf.errors.ResourceExhaustedError:
        say(event="full")


if __name__ == "__main__":
    require(tf.config.list_physical_devices("GPU"), "TensorFlow finds no GPU")
    run_chosen(device, train, cap)
