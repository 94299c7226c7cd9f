"""Collectors on threads."""

import itertools
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, VectorEnv

from jaxreplay.host.actors import Actors
from jaxreplay.host.collector import Collector
from jaxreplay.host.evaluation import evaluate
from tests.host.envs import Counter, counters, first_action
from tests.processes import run_together

PATIENCE = 60


class Clocks(VectorEnv):
    """Envs that observe `[name, 0, step]` and never end. It says how far it has come."""

    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space
    autoreset_mode = AutoresetMode.NEXT_STEP

    def __init__(self, first=0, num_envs=2):
        self.num_envs, self.time, self.moved = num_envs, 0, threading.Condition()
        self.names = first + np.arange(num_envs)

    def observe(self):
        return np.array([[name, 0, self.time] for name in self.names], np.float32)

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, actions):
        with self.moved:
            self.time += 1
            self.moved.notify_all()
        never = np.zeros(self.num_envs, bool)
        return self.observe(), np.ones(self.num_envs), never, never, {}

    def wait_until(self, time):
        with self.moved:
            assert self.moved.wait_for(lambda: self.time >= time, PATIENCE)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())  # Another module's garbage may still have one.
    yield
    assert not [t for t in set(threading.enumerate()) - before if t.name.startswith("jaxreplay")]


@pytest.mark.thorough
def test_100000_steps_reach_a_slow_learner_once_in_order_in_bounded_memory():
    envs = [Clocks(10 * i, 10) for i in range(4)]
    received = np.zeros(40, int)
    with Actors([Collector(e, first_action) for e in envs], None, 50, queue_size=2) as actors:
        assert actors.num_envs == 40
        while actors.num_steps < 100_000:
            # The slowest learner there is: it goes on only when every actor is as far ahead as
            # it may be, which is two deliveries.
            for env, done in zip(envs, received[::10], strict=True):
                env.wait_until(done + 100)
            assert [env.time for env in envs] == (received[::10] + 100).tolist()
            delivery = actors.get(PATIENCE)
            obs, ids = np.asarray(delivery.steps.obs), delivery.env_ids
            assert (obs[..., 0] == ids).all()
            assert (obs[..., 2] == received[ids] + np.arange(50)[:, None]).all()
            received[ids] += 50
    assert received.sum() == 100_000
    assert received.min() > 2000
    assert all(env.closed for env in envs)


def test_actors_take_fresh_params_that_the_learner_may_then_donate():
    def policy(params, obs, key):
        return jnp.zeros(2, int), jnp.full(2, params["version"])

    update = jax.jit(lambda params: {"version": params["version"] + 1}, donate_argnums=0)
    params = {"version": jnp.zeros((), int)}
    with Actors([Collector(Clocks(), policy)], params, 4, queue_size=1) as actors:
        for turn, delivery in enumerate(itertools.islice(actors, 20)):
            assert (np.asarray(delivery.steps.extras) == delivery.version).all()
            assert turn - 1 <= delivery.version <= turn
            params = update(params)
            actors.set_params(params)


@pytest.mark.parametrize("hide", [lambda rng: [{"rng": rng}], lambda rng: np.array([{"rng": rng}])])
def test_a_generator_inside_an_object_never_repeats_and_the_rest_is_copied(hide):
    def policy(agent, obs, key):
        agent.calls += 1
        return np.zeros(2, int), agent.parts[0]["rng"].random(2)

    agent = types.SimpleNamespace(parts=hide(np.random.default_rng(0)), calls=0)
    seen = set()
    with Actors([Collector(Clocks(), policy)], agent, 1, queue_size=1) as actors:
        for delivery in itertools.islice(actors, 6):
            seen.add(np.asarray(delivery.steps.extras).tobytes())
            actors.set_params(agent)
    assert (len(seen), agent.calls) == (6, 0)


def test_a_function_of_jax_among_the_params_is_not_copied():
    seen = []

    def policy(params, obs, key):
        seen.append(params)
        return np.zeros(2, int), None

    functions = [jax.nn.relu, jax.nn.silu]
    with Actors([Collector(Clocks(), policy)], functions, 1) as actors:
        actors.get(PATIENCE)
    assert seen[0] == functions  # A copy is a new function to `jit`, which would compile again.


def test_episodes_name_envs_across_actors():
    collectors = [Collector(counters(), first_action) for _ in range(2)]
    with Actors(collectors, None, 6) as actors:
        assert actors.example().obs.shape == (3,)
        delivery = next(d for d in actors if d.env_ids[0] == 2)
    assert [(e.env, e.length) for e in delivery.episodes] == [(2, 2), (3, 3), (2, 2)]
    assert delivery.num_steps == 9


@pytest.mark.parametrize("ratio", [0.5, 8])
def test_samples_per_insert_holds_both_sides(ratio):
    env = Clocks()
    collectors = [Collector(env, first_action)]
    with Actors(collectors, None, 4, samples_per_insert=ratio, min_steps=20) as actors:
        inserted = 0
        for sampled in range(16, 500, 16):
            inserted += sum(delivery.num_steps for delivery in actors.before_sampling(16))
            assert 0 <= inserted - (20 + sampled / ratio) < 8
            assert 2 * env.time <= inserted + 2 * 8
        assert actors.num_samples == sampled


def test_without_a_limit_the_learner_waits_only_for_the_first_steps():
    env, gate = Clocks(), threading.Event()
    step = env.step
    env.step = lambda actions: (env.time < 12 or gate.wait(PATIENCE)) and step(actions)
    with Actors([Collector(env, first_action)], None, 4, min_steps=24) as actors:
        assert len(list(actors.before_sampling(1000))) == 3
        assert list(actors.before_sampling(1000)) == []
        with pytest.raises(TimeoutError):
            actors.get(timeout=0.01)
        gate.set()
        env.wait_until(17)
        assert list(actors.before_sampling(1000))


def test_the_learner_gets_a_dead_actors_exception():
    broken = counters(fail_at=7, error=ZeroDivisionError("the env broke"))
    collectors = [Collector(Clocks(), first_action), Collector(broken, first_action)]
    with Actors(collectors, None, 4) as actors:
        with pytest.raises(ZeroDivisionError, match=r"the env broke\nRaised in actor 1"):
            while True:
                actors.get(PATIENCE)
        with pytest.raises(ZeroDivisionError):
            actors.get(PATIENCE)


def test_an_exception_that_the_learner_never_reached_is_a_warning():
    envs = counters("list", fail_at=1)
    reached = threading.Event()
    step = envs[0].step
    envs[0].step = lambda action: reached.set() or step(action)
    actors = Actors([Collector(envs, first_action)], None, 4)
    assert reached.wait(PATIENCE)
    with pytest.warns(RuntimeWarning, match="the env broke"):
        actors.close()


def test_an_interrupt_closes_everything():
    env = Clocks()
    with (
        pytest.raises(KeyboardInterrupt),
        Actors([Collector(env, first_action)], None, 4) as actors,
    ):
        env.wait_until(8)
        raise KeyboardInterrupt
    assert env.closed
    with pytest.raises(RuntimeError, match="closed"):
        actors.get()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"collectors": []}, "list of Collectors"),
        ({"collectors": [Clocks()]}, "list of Collectors"),
        ({"num_steps": 0}, "num_steps"),
        ({"queue_size": 0}, "queue_size"),
        ({"samples_per_insert": 0}, "samples_per_insert"),
    ],
)
def test_a_wrong_setting_is_refused(settings, message):
    good = {"collectors": [Collector(Clocks(), first_action)], "params": None, "num_steps": 4}
    with pytest.raises((TypeError, ValueError), match=message):
        Actors(**good | settings)


def test_a_shared_collector_or_a_wrong_policy_starts_no_thread():
    with pytest.raises(ValueError, match="more than once"):
        Actors([Collector(Clocks(), first_action)] * 2, None, 4)
    with pytest.raises(TypeError, match="action, extras"):
        Actors([Collector(Clocks(), lambda params, obs, key: obs)], None, 4)


def test_seeds_that_two_envs_would_share_are_refused():
    def collectors(*seeds):
        return [Collector(Clocks(num_envs=4), first_action, seed=seed) for seed in seeds]

    for seeds in (0, 1), (0, 0), (3, 100, 0):
        with pytest.raises(ValueError, match=r"collectors 0 and \d.*seed=i \* num_envs"):
            Actors(collectors(*seeds), None, 4)
    Actors(collectors(4, 0, None, None), None, 4).close()


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_an_envpools_own_seed_counts():
    envpool = pytest.importorskip("envpool")

    def collectors(pool_seeds, seeds):
        pools = [envpool.make_gymnasium("CartPole-v1", num_envs=2, seed=s) for s in pool_seeds]
        return [Collector(x, first_action, seed=s) for x, s in zip(pools, seeds, strict=True)]

    with pytest.raises(ValueError, match="the same seed"):
        Actors(collectors([42, 42], [0, 2]), None, 4)
    with pytest.raises(ValueError, match="the same keys"):
        Actors(collectors([0, 2], [7, 7]), None, 4)
    Actors(collectors([0, 2], [0, 1]), None, 4).close()


@pytest.mark.thorough
def test_a_hung_env_is_left_behind_and_the_others_are_closed():
    hung, other = Counter(), Counter()
    entered, release = threading.Event(), threading.Event()

    def hang(action):
        entered.set()
        release.wait()
        return Counter.step(hung, action)

    hung.step = hang
    collectors = [Collector(hung, first_action), Collector(other, first_action)]
    with pytest.warns(RuntimeWarning, match=r"Actors \[0\] hang"), Actors(collectors, None, 1):
        assert entered.wait(PATIENCE)
        with pytest.raises(RuntimeError, match="being stepped by Actors"):
            evaluate(other, first_action, None, 1)
        while other.calls < 2:  # Then its actor is waiting at the full queue.
            release.wait(0.01)
    assert (hung.closed, other.closed) == (False, True)
    release.set()
    for thread in threading.enumerate():
        if thread.name.startswith("jaxreplay-actor"):
            thread.join(PATIENCE)
    assert hung.calls == 1


@pytest.mark.slow
@pytest.mark.parametrize("where", ["thread", "process"])
def test_a_program_with_a_hung_env_exits(where):
    (output,) = run_together(["-m", "tests.host.hung_actor", where])
    assert "left the block" in output
    assert "Traceback" not in output
