"""Kills a process that uses a folder. `JAXREPLAY_KILLS=200` kills it more often."""

import collections
import multiprocessing
import os
import time

import jax
import numpy as np
import pytest

from jaxreplay.replay import flusher
from jaxreplay.replay import folder as folders
from tests.replay import folder_script as script

LATENT = 20_001
"""Rows of many pages, which a kill can tear."""
STAGES = [None, "open", "flush", "call"]


def work(kind, path, cache, progress):
    """Goes on with the script. It tells its stage, its calls, and those that it has flushed."""
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.devices()
    folders._LEAST_BACKLOG_BYTES = 2**22  # So that it also flushes by itself.
    flusher._DELAY = flusher._TICK = 0.02
    progress[0] = STAGES.index("open")
    folder = folders.Folder(path, script.BUFFERS[kind], lambda: progress[1])
    if folder.state is None:
        folder.init(script.example(kind, LATENT))
    progress[1] = folder.saved_notes or 0
    while multiprocessing.parent_process().is_alive():
        progress[0], number = STAGES.index("call"), progress[1]
        with folder._flusher.lock:  # So that a flush notes the calls that it has.
            script.call(kind, folder.buffer, folder.state, number, LATENT)
            progress[1] = number + 1
        if number % 13 == 0:
            progress[0] = STAGES.index("flush")
            folder.flush()
            progress[2] = number + 1


class Victim:
    """A folder whose process is killed again and again, and the state that it should have."""

    def __init__(self, kind, path, hits):
        self.kind, self.path, self.hits, self.done = kind, path, hits, 0
        self.buffer = script.BUFFERS[kind]
        self.expected = self.buffer.init(script.example(kind, LATENT))

    def run_and_kill(self, is_time, delay):
        """Returns the calls that were made, and those that were surely flushed."""
        context = multiprocessing.get_context("forkserver")
        # Importing starts none of JAX's threads, which a fork would lose.
        context.set_forkserver_preload(["jaxreplay", "pytest", __name__])
        progress = context.RawArray("i", [0, self.done, self.done])
        arguments = self.kind, self.path, jax.config.jax_compilation_cache_dir, progress
        worker = context.Process(target=work, args=arguments)
        worker.start()
        try:
            while not is_time(*progress[:2]):
                assert worker.is_alive()
                time.sleep(0.002)
            time.sleep(delay)
            assert worker.is_alive()
        finally:
            worker.kill()
            worker.join()
        stage, calls, flushed = progress
        name = "clear" if calls % 41 == 4 else ("add", "add", "write", "update")[calls % 4]
        self.hits[name if STAGES[stage] == "call" else STAGES[stage]] += 1
        return calls, flushed

    def assert_is_at_a_flush(self, calls, flushed):
        folder = folders.Folder(self.path, self.buffer, lambda: None)
        start, self.done = self.done, folder.saved_notes
        assert flushed <= self.done <= calls
        self.expected = script.play(self.kind, self.buffer, self.expected, start, self.done, LATENT)
        script.assert_same(folder.state, self.expected)
        folder.close()


@pytest.mark.slow
def test_after_a_kill_a_folder_is_as_it_was_at_a_flush(tmp_path, quick_compiles):
    rng, hits = np.random.default_rng(0), collections.Counter()
    plain, stacked = (Victim(kind, tmp_path / kind, hits) for kind in ("plain", "stacked"))
    for kill in range(int(os.environ.get("JAXREPLAY_KILLS", 4))):
        victim = stacked if kill % 7 == 6 else plain  # The plain one restarts much sooner.
        compiled = victim.done + 5
        made = victim.run_and_kill(lambda _, calls, x=compiled: calls > x, rng.uniform(0, 0.15))
        if kill % 10 == 1:  # Again, while it rolls back.
            again = victim.run_and_kill(lambda stage, _: stage, rng.uniform(0, 0.1))
            made = max(made[0], again[0]), made[1]
        victim.assert_is_at_a_flush(*made)
    print(f"{plain.done + stacked.done} calls. Killed in: {dict(hits)}")
