"""Files from writers that need MuJoCo or TensorFlow. Each test is skipped without its library.

The `test-writers` extra installs them, on Python 3.11.
"""

import numpy as np
import pytest

from tests.io.datasets import writers
from tests.io.datasets.reading import read_with_report
from tests.io.scene import assert_same

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("add_info", [False, True])
def test_ogbenchs_dicts(tmp_path, compact, add_info):
    ogbench = pytest.importorskip("ogbench")
    data = writers.ogbench(writers.random_episodes(0))
    path = data.save(data.tables, tmp_path)
    table = ogbench.load_dataset(str(path), compact_dataset=compact, add_info=add_info)
    steps, report = read_with_report(table, format=None if compact or add_info else "ogbench")
    assert_same(steps, data.steps)
    assert report.formats == {"ogbench"}


def test_envloggers_rlds(tmp_path):
    envlogger = pytest.importorskip("envlogger")
    tfds = pytest.importorskip("tensorflow_datasets")
    import dm_env
    from envlogger.backends.tfds_backend_writer import TFDSBackendWriter

    episodes = writers.random_episodes(0)

    def time_steps():
        for x in episodes:
            yield dm_env.restart(x.seen[0])
            for reward, seen, last in zip(x.reward, x.seen[1:], x.last, strict=True):
                kind = dm_env.StepType.LAST if last else dm_env.StepType.MID
                yield dm_env.TimeStep(kind, reward, np.float32(not (last and x.terminates)), seen)

    class Playback(dm_env.Environment):
        script = time_steps()

        def reset(self):
            return next(self.script)

        def step(self, action):
            return next(self.script)

        def observation_spec(self):
            return dm_env.specs.Array((2,), np.float32)

        action_spec = observation_spec

    pair = tfds.features.Tensor(shape=(2,), dtype=np.float32)
    config = tfds.rlds.rlds_base.DatasetConfig(
        name="walks",
        observation_info=pair,
        action_info=pair,
        reward_info=np.float32,
        discount_info=np.float32,
    )
    backend = TFDSBackendWriter(str(tmp_path), config, max_episodes_per_file=100)
    with envlogger.EnvLogger(Playback(), backend=backend) as env:
        for episode in episodes:
            env.reset()
            for action in episode.action:
                env.step(action)

    dataset = tfds.builder_from_directory(str(tmp_path)).as_dataset(split="all")
    steps, report = read_with_report(tfds.as_numpy(dataset))
    assert_same(steps, writers.with_discounts(writers.all_steps(episodes)))
    assert report.formats == {"rlds"}
