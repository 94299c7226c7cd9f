"""Workers on a cluster of two nodes, which die while the learner stores their steps."""

import os
import signal
import time
from functools import partial

import jax
import numpy as np
import pytest

import jaxreplay as rp
from tests.host.ray_envs import EPISODE, IDENTITY, PATIENCE, PID, SEED, STEP, pid_of, stamped
from tests.packages import optional

ray = optional("ray")
Cluster = optional("ray.cluster_utils", "Cluster")
NodeAffinity = optional("ray.util.scheduling_strategies", "NodeAffinitySchedulingStrategy")
pytestmark = pytest.mark.ray

LENGTH, WINDOW, GAMMA, CAPACITY = 7, 3, 0.5, 4096
LARGE = 8192
"""A rollout of such observations waits in its node's object store, and is lost with that node."""


@pytest.fixture(scope="module")
def cluster():
    checks = {"initial_delay_ms": 0, "period_ms": 500, "failure_threshold": 5}
    quick_to_notice = {f"health_check_{name}": value for name, value in checks.items()}
    cluster = Cluster()
    try:
        # The GPU is only a number in Ray's books.
        cluster.add_node(
            num_cpus=2, num_gpus=1, include_dashboard=False, _system_config=quick_to_notice
        )
        ray.init(address=cluster.address)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.mark.parametrize(("options", "expected"), [({}, "cpu"), ({"num_gpus": 1}, "cuda")])
def test_a_worker_leaves_the_accelerator_unless_it_asks_for_one(cluster, options, expected):
    def report(seed):
        raise LookupError(f"platforms: {jax.config.jax_platforms}, {os.environ['JAX_PLATFORMS']}")

    machine_with_a_gpu = {"env_vars": {"JAX_PLATFORMS": "cuda"}}
    with pytest.raises(LookupError, match=f"platforms: {expected}, {expected}"):
        rp.RayCollector(report, 0, runtime_env=machine_with_a_gpu, **options).example(None)


def test_workers_are_spread_over_the_nodes_and_end_with_their_connection(cluster):
    def seeded_by_node(seed):
        return stamped(int(ray.get_runtime_context().get_node_id()[:7], 16))

    other = cluster.add_node(num_cpus=2)
    cluster.wait_for_nodes()
    collectors = [rp.RayCollector(seeded_by_node, seed, num_cpus=0.01) for seed in (0, 2)]
    nodes = {collector.get_state()["seed"] for collector in collectors}
    cluster.remove_node(other)
    ray.shutdown()
    with pytest.raises(RuntimeError, match="Ray was shut down"):
        collectors[0].collect(None, 1)
    ray.init(address=cluster.address)
    for collector in collectors:
        with collector, pytest.raises(RuntimeError, match="Ray was shut down"):
            collector.collect(None, 1)
    assert len(nodes) == 2


class Learner:
    """Stores deliveries in two buffers, and keeps each env's observations for comparison."""

    def __init__(self, actors):
        views = rp.NStep(WINDOW, gamma=GAMMA), rp.Sequences(WINDOW)
        self.buffers = [rp.Buffer(4 * CAPACITY, num_envs=4, view=view) for view in views]
        example = without_padding(actors.example())
        self.states = [buffer.init(example) for buffer in self.buffers]
        self.actors, self.pids = actors, {}
        self.obs = [[] for _ in range(4)]

    def receive(self):
        delivery = self.actors.get(PATIENCE)
        steps = without_padding(jax.device_get(delivery.steps))
        self.states = [
            buffer.extend(state, steps, env_ids=delivery.env_ids)
            for buffer, state in zip(self.buffers, self.states, strict=True)
        ]
        assert (steps.first == (steps.obs[..., STEP] == 0)).all()
        for column, env in enumerate(delivery.env_ids):
            self.obs[env] += steps.obs[:, column].tolist()
        self.pids[delivery.env_ids[0] // 2] = pid_of(steps)

    def receive_until_replaced(self, dead):
        while len(self.pids) < 2 or dead & set(self.pids.values()):
            self.receive()


def without_padding(steps):
    return steps.replace(obs=steps.obs[..., :IDENTITY], next_obs=steps.next_obs[..., :IDENTITY])


def later(obs, steps):
    return obs + np.multiply.outer(steps, np.arange(IDENTITY) == STEP)


def steps_left(obs):
    """How many received steps of its episode there are, from each of one env's steps on."""
    episodes = [tuple(row) for row in obs[:, [SEED, EPISODE]]]
    last = dict(zip(episodes, obs[:, STEP], strict=True))
    return np.array([last[episode] for episode in episodes]) + 1 - obs[:, STEP]


def assert_once_and_in_order(obs):
    """Each worker's steps count from 0 with no gap, and no worker comes back."""
    runs = np.split(obs, np.flatnonzero(np.diff(obs[:, PID])) + 1)
    for run in runs:
        assert (run[:, EPISODE] * LENGTH + run[:, STEP] == np.arange(len(run))).all()
    return [run[0, SEED] for run in runs]


def assert_windows_are_right(data, obs, left):
    steps = np.minimum(left, WINDOW)
    ahead = np.arange(WINDOW)
    rewards = (obs[:, STEP, None] + 1 + ahead) * GAMMA**ahead * (ahead < steps[:, None])
    terminated = (obs[:, STEP] + steps == LENGTH) & (obs[:, EPISODE] % 2 == 1)
    np.testing.assert_array_equal(data.obs, obs)
    np.testing.assert_array_equal(data.next_obs, later(obs, steps))
    np.testing.assert_array_equal(data.reward, rewards.sum(1))
    np.testing.assert_array_equal(data.discount, GAMMA**steps * ~terminated)


def assert_sequences_are_right(data, obs, left):
    """Up to the first step that starts another episode, a sequence counts on from its start."""
    for t in range(WINDOW):
        inside = t < left
        np.testing.assert_array_equal(data.obs[inside, t], later(obs[inside], t))
        np.testing.assert_array_equal(data.next_obs[inside, t], later(obs[inside], t + 1))
        assert data.valid[inside, t].all()
        assert (data.first | ~data.valid)[left == t, t].all()


@pytest.mark.filterwarnings("ignore:RayCollector.*died")
def test_every_window_and_sequence_is_right_after_workers_and_a_node_die(cluster):
    rng, node = np.random.default_rng(0), cluster.add_node(num_cpus=2)
    cluster.wait_for_nodes()
    on_that_node = NodeAffinity(node.node_id, soft=True)
    make = partial(stamped, length=LENGTH, size=LARGE, before_step=lambda calls: time.sleep(0.005))
    collectors = [rp.RayCollector(make, seed, scheduling_strategy=on_that_node) for seed in (0, 2)]
    with rp.Actors(collectors, None, 5) as actors:
        learner = Learner(actors)
        learner.receive_until_replaced(set())
        for victims in [0], [1], "the node":
            for _ in range(rng.integers(5, 15)):
                learner.receive()
            time.sleep(rng.uniform(0, 0.05))
            if victims == "the node":
                dead = set(learner.pids.values())
                cluster.remove_node(node, allow_graceful=False)
            else:
                dead = {learner.pids[victims[0]]}
                os.kill(*dead, signal.SIGKILL)
            learner.receive_until_replaced(dead)
        for _ in range(6):
            learner.receive()

    seeds, cut_short = [], 0
    for env, obs in enumerate(map(np.array, learner.obs)):
        assert len(obs) < CAPACITY
        seeds += assert_once_and_in_order(obs)
        left, stored = steps_left(obs), len(obs) - WINDOW  # The newest windows are incomplete.
        cut_short += ((left == 1) & (obs[:, STEP] < LENGTH - 1))[:stored].sum()
        index = rp.Index(np.full(CAPACITY, env), np.arange(CAPACITY))
        checks = assert_windows_are_right, assert_sequences_are_right
        for buffer, state, check in zip(learner.buffers, learner.states, checks, strict=True):
            batch = jax.device_get(buffer.read(state, index))
            assert batch.valid[:stored].all()
            data = jax.tree.map(lambda leaf, stored=stored: leaf[:stored], batch.data)
            check(data, obs[:stored], left[:stored])
    assert len(set(seeds)) == len(seeds) == 4 * 3
    assert cut_short > 0
