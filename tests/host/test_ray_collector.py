"""A collector in a Ray worker, on a cluster of one node."""

import collections
import os
import random
import signal
import threading
import time
from functools import partial

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, struct

import jaxreplay as rp
from jaxreplay.host import ray_actor, ray_messages
from tests.host.ray_envs import PATIENCE, SEED, STEP, has_ended, pid_of, stamped, wait_until
from tests.host.test_packing import assert_same_bits
from tests.packages import optional
from tests.signals import handled_by

ray = optional("ray")
eqx = optional("equinox")
pytestmark = pytest.mark.ray


@pytest.fixture(scope="module", autouse=True)
def started(ray_is_shut_down):
    """The first collector starts Ray. Returns the SIGTERM handlers from before and after."""

    def handler(number, frame):
        raise SystemExit

    assert not ray.is_initialized()
    with handled_by(signal.SIGTERM, handler):
        rp.RayCollector(stamped, 0).close()
        return handler, signal.getsignal(signal.SIGTERM)


def test_ray_starts_without_a_dashboard_and_leaves_the_sigterm_handler(started):
    assert not ray.init(ignore_reinit_error=True).dashboard_url
    assert started[0] is started[1]


class Noisy(nnx.Module):
    def __init__(self):
        self.weights, self.rngs = nnx.Param(jnp.ones((4, 2))), nnx.Rngs(0)


def recurrent_cartpoles(seed):
    def policy(net, carry, obs, key):
        logits = obs @ net.weights[...] + carry + jax.random.normal(net.rngs(), (2,))
        return jax.random.categorical(key, logits), {"logits": logits}, jnp.tanh(logits)

    def critic(net, obs):
        return (obs @ net.weights[...]).sum(-1)

    envs = gym.make_vec("CartPole-v1", 3, max_episode_steps=12)
    return rp.Collector(envs, policy, seed=seed, critic=critic, carry=np.zeros((1, 2)))


def test_a_worker_delivers_what_a_thread_does_bit_for_bit():
    def deliveries(collector):
        with rp.Actors([collector], Noisy(), 9) as actors:
            return actors.example(), [actors.get(PATIENCE) for _ in range(5)]

    remote = deliveries(rp.RayCollector(recurrent_cartpoles, 5))
    assert_same_bits(remote, deliveries(recurrent_cartpoles(5)))
    assert sum(len(delivery.episodes) for delivery in remote[1]) >= 9
    assert isinstance(remote[1][0].steps.obs, jax.Array)


def scripted_cartpoles(seed):
    script = iter(np.random.default_rng(0).integers(2, size=(1000, 2)))

    def policy(scale, obs, key):
        return next(script), scale * obs

    return rp.Collector(gym.make_vec("CartPole-v1", 2), policy, seed=seed, device="host")


def test_direct_calls_and_resuming_match_a_local_collector_in_64_bits():
    def run(collector):
        scale = np.array(0.1)
        with collector:
            seen = [collector.example(scale), collector.collect(scale, 30), collector.episodes]
            state = collector.get_state()
            collector.set_state(state)
            scale += 1
            seen += [collector.collect(scale, 30), state, collector.get_state()]
            return [*seen, collector.num_envs, collector.agents, collector.num_episodes]

    jax.config.update("jax_enable_x64", True)
    try:
        remote, local = run(rp.RayCollector(scripted_cartpoles, 1)), run(scripted_cartpoles(1))
    finally:
        jax.config.update("jax_enable_x64", False)
    assert_same_bits(remote, local)
    assert type(remote[1].extras) is np.ndarray and remote[1].extras.dtype == np.float64
    assert remote[1].obs.flags.writeable


def reporting(seed):
    """Stores the parameters' version, numbers from their generators, and the traces so far."""
    traces = []

    @eqx.filter_jit
    def act(net, obs):
        traces.append(None)
        return jax.vmap(net)(obs.astype(float)).argmax(-1)

    def policy(params, obs, key):
        action, drawn = act(params["net"], obs), [rng.random() for rng in params["rngs"]]
        extras = {"version": params["version"], "traces": len(traces), "drawn": np.array(drawn)}
        return action, jax.tree.map(lambda x: np.stack([x, x]), extras)

    return stamped(seed, policy)


def test_workers_and_threads_mix_and_each_version_is_sent_and_compiled_once(monkeypatch):
    sent, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda value: sent.append(value) or put(value))
    params = {
        "net": eqx.nn.MLP(4, 2, 3, 1, final_activation=lambda x: x, key=jax.random.key(0)),
        "rngs": [np.random.default_rng(0), np.random.RandomState(1), random.Random(2)],
        "version": 0,
    }
    collectors = [rp.RayCollector(reporting, 0), reporting(2), rp.RayCollector(reporting, 4)]
    drawn = collections.defaultdict(list)
    with rp.Actors(collectors, params, 2, queue_size=1) as actors:
        for version in range(4):
            up_to_date = set()
            while len(up_to_date) < 3:
                delivery = actors.get(PATIENCE)
                steps = jax.device_get(delivery.steps)
                assert (steps.obs[..., SEED] == delivery.env_ids).all()
                assert (steps.extras["version"] == delivery.version).all()
                assert (steps.extras["traces"] == 1).all()
                drawn[delivery.env_ids[0], delivery.version] += steps.extras["drawn"][:, 0].tolist()
                if delivery.version == version:
                    up_to_date.add(delivery.env_ids[0])
            if version < 3:
                actors.set_params(params | {"version": version + 1})
    assert [message.load()["version"] for message in sent] == [0, 1, 2, 3]
    # The thread draws thousands while the workers compile, and so many float32s repeat by chance.
    first = [row for rows in drawn.values() for row in rows[:4]]
    assert len(drawn) == 3 * 4
    assert all(len(set(column)) == len(first) for column in zip(*first, strict=True))


def test_a_worker_steps_while_a_delivery_travels_and_pauses_at_a_full_queue(tmp_path, monkeypatch):
    arrived, unpack = threading.Event(), ray_messages.StepPacker.unpack
    monkeypatch.setattr(
        ray_messages.StepPacker, "unpack", lambda *args: arrived.wait(PATIENCE) and unpack(*args)
    )
    make = partial(stamped, before_step=lambda calls: (tmp_path / str(calls)).touch())
    with rp.Actors([rp.RayCollector(make, 0)], None, 3, queue_size=2) as actors:
        wait_until((tmp_path / "6").exists)
        arrived.set()
        actors.get(PATIENCE)
        wait_until((tmp_path / "9").exists)
    assert not (tmp_path / "10").exists()


def test_an_exception_reaches_the_learner_after_the_earlier_steps_and_is_not_retried(tmp_path):
    def break_at_five(calls):
        (tmp_path / str(calls)).touch()
        if calls == 5:
            raise ZeroDivisionError("the env broke")

    collector = rp.RayCollector(partial(stamped, before_step=break_at_five), 0)
    with rp.Actors([collector], None, 2, queue_size=4) as actors:
        pid, _ = pid_of(actors.get(PATIENCE).steps), actors.get(PATIENCE)
        with pytest.raises(ZeroDivisionError, match=r"(?s)in break_at_five.*the env broke"):
            actors.get(PATIENCE)
        collector.example(None)  # The worker has now dealt with every earlier request.
    assert not (tmp_path / "6").exists()
    wait_until(lambda: has_ended(pid))


@pytest.mark.usefixtures("ctrl_c_raises")
def test_after_an_interrupt_new_episodes_begin(monkeypatch):
    with rp.RayCollector(stamped, 0) as collector:
        collector.collect(None, 2)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ray, "wait", lambda *args, **options: signal.raise_signal(signal.SIGINT))
            collector.collect(None, 2)
        steps = jax.device_get(collector.collect(None, 2))
        assert steps.first[0].all() and steps.obs[:, 0, STEP].tolist() == [0, 1]
        assert collector.num_steps == 8


def test_restarts_never_reuse_a_seed_and_end_at_max_restarts():
    # This collector ignores its seed, so the restart has to reseed it.
    with rp.RayCollector(lambda seed: stamped(0), 0, max_restarts=1) as collector:
        before = collector.collect(None, 3)
        os.kill(pid_of(before), signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="died. Restart 1 of 1"):
            after = collector.collect(None, 3)
        assert after.first[0].all() and collector.num_steps == 12
        seeds = [*before.obs[0, :, SEED].tolist(), *after.obs[0, :, SEED].tolist()]
        assert len({*seeds, collector.get_state()["seed"]}) == 5
        os.kill(pid_of(after), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="has used up max_restarts=1"):
            collector.collect(None, 3)


@pytest.mark.filterwarnings("error:RayCollector")
def test_close_stops_a_long_rollout_closes_the_envs_and_ends_the_worker(tmp_path):
    def before_step(calls):
        (tmp_path / "stepping").touch()
        time.sleep(0.01)

    def on_close():
        (tmp_path / "closed").write_text(str(os.getpid()))

    collector = rp.RayCollector(partial(stamped, before_step=before_step, on_close=on_close), 0)
    with rp.Actors([collector], None, 100_000):
        wait_until((tmp_path / "stepping").exists)
    wait_until(partial(has_ended, int((tmp_path / "closed").read_text())))
    with pytest.raises(RuntimeError, match="closed"):
        collector.collect(None, 1)


@pytest.mark.filterwarnings("error:RayCollector")
@pytest.mark.usefixtures("ctrl_c_raises")
def test_close_just_after_a_rollout_is_requested_still_closes_the_envs(tmp_path, monkeypatch):
    with rp.RayCollector(partial(stamped, on_close=(tmp_path / "closed").touch), 0) as collector:
        collector.collect(None, 1)
        # Ray may lose the calls that follow one which it cancels before sending.
        monkeypatch.setattr(ray, "cancel", lambda call: cancelled_at.append(time.monotonic()))
        cancelled_at, requested_at = [], time.monotonic()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ray, "wait", lambda *args, **options: signal.raise_signal(signal.SIGINT))
            collector.collect(None, 1)
    assert (tmp_path / "closed").exists()
    assert all(moment - requested_at >= ray_actor.POLL_SECONDS for moment in cancelled_at)


@pytest.mark.filterwarnings("error:RayCollector")
def test_closing_a_collector_under_its_actors_reaches_the_learner(tmp_path):
    make = partial(stamped, before_step=lambda calls: (tmp_path / "stepping").touch())
    with rp.RayCollector(make, 0) as collector, rp.Actors([collector], None, 100_000) as actors:
        wait_until((tmp_path / "stepping").exists)
        collector.close()
        with pytest.raises(RuntimeError, match="this collector is closed"):
            actors.get(PATIENCE)


def test_close_kills_a_worker_that_hangs(tmp_path):
    def hang(calls):
        (tmp_path / str(os.getpid())).touch()
        threading.Event().wait()

    actors = rp.Actors([rp.RayCollector(partial(stamped, before_step=hang), 0)], None, 1)
    wait_until(lambda: any(tmp_path.iterdir()))
    with pytest.warns(RuntimeWarning, match="did not close its envs"):
        actors.close()
    wait_until(partial(has_ended, int(next(tmp_path.iterdir()).name)))


@pytest.mark.parametrize(
    ("make_collector", "error", "message"),
    [
        (lambda seed: gym.make("Nothing-v0"), gym.error.NameNotFound, "in <lambda>"),
        (lambda seed: gym.make("CartPole-v1"), TypeError, "must return a Collector"),
    ],
)
def test_a_make_collector_that_fails_is_named(make_collector, error, message):
    with pytest.raises(error, match=message):
        rp.Actors([rp.RayCollector(make_collector, 0)], None, 1)


def test_what_cannot_be_sent_is_named_and_the_worker_goes_on():
    class Unimportable(struct.PyTreeNode):
        weight: float

    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"make_collector .* cannot be pickled.*lock"):
        rp.RayCollector(lambda seed: lock, 0)
    with rp.RayCollector(stamped, 0) as collector:
        with pytest.raises(TypeError, match=r"params .* cannot be pickled.*lock"):
            collector.collect(lock, 1)
        with pytest.raises(TypeError, match="Define it in a module"):
            collector.collect(Unimportable(1.0), 1)
        with pytest.raises(ValueError, match="same seed"):
            rp.Actors([collector, stamped(1)], None, 1)
        assert collector.collect(None, 1).first.all()


def test_resources_that_no_node_has_are_named():
    with pytest.raises(ValueError, match=r"needs {'simulator': 2}, but no node"):
        rp.RayCollector(stamped, 0, resources={"simulator": 2})


def test_resources_that_stay_in_use_give_a_warning_and_then_an_error(monkeypatch):
    cores = int(ray.cluster_resources()["CPU"])
    with rp.RayCollector(stamped, 0, num_cpus=cores) as first:
        assert first.num_envs == 2
        monkeypatch.setattr(ray_actor, "_SLOW_START_SECONDS", 0.2)
        monkeypatch.setattr(ray_actor, "_START_TIMEOUT", 0.4)
        with (
            pytest.warns(RuntimeWarning, match="has not started a worker"),
            pytest.raises(RuntimeError, match=r"did not start a worker.*'num_cpus': 1"),
        ):
            rp.RayCollector(stamped, 2, num_cpus=1).example(None)
