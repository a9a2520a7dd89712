"""How the scripts speak to the selftest. It is the probe's way: a JSON object a line."""

import json
import sys
import time
from collections.abc import Callable, Mapping

Step = Callable[[], object]


def say(phase: str, **results: object) -> None:
    print(json.dumps({"phase": phase, **results}), flush=True)


def run_until(step: Step, end: int) -> int:
    done = 0
    while not done or time.monotonic_ns() < end:
        step()
        done += 1
    return done


def serve(steps: Mapping[str, Step]) -> None:
    """Measures steps a second for each line of input, which has nanoseconds and may have a step's name.

    It runs for a quarter as long before and after, so that jobs which start together compete all the while.
    """
    for step in steps.values():
        for _ in range(3):  # the first ones compile kernels and fill caches
            step()
    say("ready")
    for order in sys.stdin:
        nanoseconds, name, *_ = order.split() + list(steps)
        step, length, start = steps[name], int(nanoseconds), time.monotonic_ns()
        run_until(step, start + length // 4)
        began = time.monotonic_ns()
        done = run_until(step, start + length * 5 // 4)
        speed = done * 1e9 / (time.monotonic_ns() - began)
        run_until(step, start + length * 3 // 2)
        say("load", speed=speed)
