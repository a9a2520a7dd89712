"""TensorFlow's side of the selftest: `version` or `memory` says what it finds."""

import sys

import tensorflow as tf
from protocol import say
from tensorflow.python.client import device_lib

if not tf.config.list_physical_devices("GPU"):
    sys.exit(f"TensorFlow {tf.__version__} finds no GPU")
if sys.argv[1] == "version":
    say("version", version=tf.__version__)
else:
    say("memory", bytes=max(d.memory_limit for d in device_lib.list_local_devices() if d.device_type == "GPU"))
