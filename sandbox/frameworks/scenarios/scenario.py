"""What the scenario scripts share. Each prints lines of JSON, and exits with a message if something is wrong."""

import json
import os
import sys
from collections.abc import Callable

MIB = 1 << 20


def say(**findings: object) -> None:
    # One write, so that the lines of several processes stay whole.
    print(json.dumps({"pid": os.getpid(), **findings}) + "\n", end="", flush=True)


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(complaint)


def run_chosen(*scenarios: Callable[[], None]) -> None:
    by_name = {scenario.__name__: scenario for scenario in scenarios}
    chosen = sys.argv[1:]
    require(chosen and by_name.keys() >= set(chosen), f"usage: {sys.argv[0]} SCENARIO..., of {', '.join(by_name)}")
    for name in chosen:
        by_name[name]()
