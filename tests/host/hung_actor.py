"""A program whose env never answers. It must leave its `with` block, and exit."""

import contextlib
import sys
import threading

from gymnasium.vector import AsyncVectorEnv

import jaxreplay as rp
from tests.host.envs import Counter, first_action
from tests.stand_in import use_second_device_if_asked


class Hung(Counter):
    def step(self, action):
        threading.Event().wait()


if __name__ == "__main__":
    use_second_device_if_asked()
    envs = AsyncVectorEnv([Hung], context="spawn") if sys.argv[1] == "process" else Hung()
    actors = rp.Actors([rp.Collector(envs, first_action)], None, 1)
    with contextlib.suppress(TimeoutError), actors:
        actors.get(timeout=1)
    print("left the block")
