"""Kills a process that uses a folder. `JAXREPLAY_KILLS=200` kills it more often."""

import collections
import itertools
import multiprocessing
import os
import time

import jax
import numpy as np
import pytest

from jaxreplay.replay import folder as folders
from tests.replay import folder_script as script

KIND, LATENT = "stacked", 20_001
"""Rows of many pages, which a kill can tear."""
OPENING, FLUSHING, CALLING = "open", "flush", "call"
STAGES = [None, OPENING, FLUSHING, CALLING]


def work(path, cache, progress):
    """Goes on with the script for ever. It tells its stage, its calls, and those it has flushed."""
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.devices()
    folders._LEAST_LOG_BYTES = 2**22  # So that it also flushes by itself.
    progress[0] = STAGES.index(OPENING)
    folder = folders.Folder(path, script.BUFFERS[KIND], lambda: progress[1])
    if folder.state is None:
        folder.init(script.example(KIND, LATENT))
    for number in itertools.count(progress[1]):
        progress[0] = STAGES.index(CALLING)
        script.call(KIND, folder.buffer, folder.state, number, LATENT)
        progress[1] = number + 1
        if number % 13 == 0:
            progress[0] = STAGES.index(FLUSHING)
            folder.flush()
            progress[2] = number + 1


@pytest.mark.slow
def test_after_a_kill_a_folder_is_as_it_was_at_a_flush(tmp_path, quick_compiles):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jaxreplay", "pytest"])  # Importing starts no thread of JAX's.
    rng, buffer, path = np.random.default_rng(0), script.BUFFERS[KIND], tmp_path / "replay"
    expected, done, hit = buffer.init(script.example(KIND, LATENT)), 0, collections.Counter()

    def run_and_kill(is_time, most_seconds):
        progress = context.RawArray("i", [0, done, done])
        cache = jax.config.jax_compilation_cache_dir
        worker = context.Process(target=work, args=(path, cache, progress))
        worker.start()
        try:
            while not is_time(progress):
                assert worker.is_alive()
                time.sleep(0.0002)
            time.sleep(rng.uniform(0, most_seconds))
            assert worker.is_alive()
        finally:
            worker.kill()
            worker.join()
        stage, calls, _ = progress
        name = "clear" if calls % 41 == 4 else ("add", "add", "write", "update")[calls % 4]
        hit[name if STAGES[stage] == CALLING else STAGES[stage]] += 1
        return progress

    for kill in range(int(os.environ.get("JAXREPLAY_KILLS", 4))):
        if kill % 8 == 3:
            _, calls, flushed = run_and_kill(lambda x: x[1] > 41 + 4 and x[1] % 41 == 4, 0)
        else:  # Once the calls are compiled.
            _, calls, flushed = run_and_kill(lambda x, start=done: x[1] > start + 8, 0.2)
        if kill % 4 == 1:  # Again, while it rolls back.
            run_and_kill(lambda x: x[0], 0.15)
        folder = folders.Folder(path, buffer, lambda: None)
        assert flushed <= folder.saved_notes <= calls
        expected = script.play(KIND, buffer, expected, done, folder.saved_notes, LATENT)
        script.assert_same(folder.state, expected)
        done = folder.saved_notes
        folder.close()
    print(f"{done} calls. Killed in: {dict(hit)}")
