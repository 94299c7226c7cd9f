"""Kills processes as they save over a checkpoint, and copies what each leaves.

Arguments: a folder with the checkpoint and the leaves of two states, and the number of kills.
The imports are paid for once: each victim is forked from here, where no JAX backend has started.
"""

import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
import tensorstore  # noqa: F401

import jaxreplay as rp

BUFFER = rp.Buffer(64)


def states(folder):
    structure = jax.tree.structure(jax.eval_shape(lambda: BUFFER.init(np.zeros(3, np.int32))))
    files = (np.load(folder / f"{i}.npz") for i in range(2))
    return [structure.unflatten(jax.device_put(list(file.values()))) for file in files]


def victim(folder, pipe):
    both = states(folder)
    for turn in range(1000):
        start = time.monotonic()
        rp.save(folder / "checkpoint", BUFFER, both[turn % 2])
        if turn == 1:
            os.write(pipe, str(time.monotonic() - start).encode())


def main(folder, kills):
    chance = random.Random(0)
    for kill in range(kills):
        ours, theirs = os.pipe()
        if not (child := os.fork()):
            victim(folder, theirs)
            os._exit(1)
        os.close(theirs)
        time.sleep(chance.uniform(0, 2) * float(os.read(ours, 64)))
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        shutil.copytree(folder / "checkpoint", folder / f"left-{kill}")
    # A background save that the program does not wait for.
    rp.save(folder / "at-exit", BUFFER, states(folder)[1], background=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
