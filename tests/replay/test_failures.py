"""No error costs a replay its steps: not a failed allocation, a full disk or a failed callback."""

import collections
import contextlib
import dataclasses
import errno
import functools
import os
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.replay import keeper
from tests.replay.test_replay import PLAIN, ThroughReplay, contents, pair
from tests.signals import handled_by, interrupted
from tests.twin import Twin

pytestmark = pytest.mark.usefixtures("quick_compiles")

FAILED_PROGRAM = jax.errors.JaxRuntimeError, ValueError
"""JAX raises the second if it has run the program before."""


def raise_late(x):
    """`x`, from a callback that raises when the program runs."""

    def fail(x):
        raise ZeroDivisionError("The callback failed.")

    return jax.pure_callback(fail, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@jax.jit
def unallocated(x):
    """An array like `x` whose computation runs out of memory, which shows only as it is read."""
    first = x.ravel()[0].astype(jnp.float32)
    turns = jnp.sin(first + jnp.arange(10**4)).sum().astype(int)  # A cheap program raises at once.
    huge = jnp.broadcast_to(first, (10**7 + 1, 10**7 + 1))
    huge = jax.lax.fori_loop(0, turns, lambda k, y: y.at[k, k].add(1), huge)
    return jnp.where(huge[1, 1] > 0, x, jnp.zeros_like(x))


@pytest.fixture(params=["memory", "folder"])
def folder(request, tmp_path):
    return tmp_path / "replay" if request.param == "folder" else None


class Failing(ThroughReplay):
    """Makes each call under a random fault first, and then again if that has stopped it."""

    def __init__(self, replay, twin, path):
        super().__init__(replay, np.random.default_rng(1))
        self.twin, self.path, self.hits = twin, path, collections.Counter()

    def __getattr__(self, name):
        if not callable(value := getattr(self.replay.buffer, name)):
            return value
        return lambda state, *args, **options: self.call(name, *args, **options)

    def add(self, state, record, **options):
        self.call("add", record, **options)

    def sample(self, state, key, size, **options):
        return self.call("sample", size)

    def call(self, name, *args, **options):
        method = functools.partial(getattr(self.replay, name), **options)
        fault = self.rng.choice(["allocation", "disk", "argument", "signal"])
        if self.rng.random() < 0.2:
            self.fail_another_call()
        results = []
        with contextlib.suppress(MemoryError, OSError, jax.errors.JaxRuntimeError):
            getattr(self, fault)(
                lambda *given: results.append(jax.block_until_ready(method(*given))), args
            )
        if results:
            return results[0]
        self.hits[fault] += 1
        self.hits[name] += 1
        heads = (np.array(self.replay.newest().position, np.int64) + 1) % 2**31
        was_added = heads.tolist() == [x % 2**31 for x in self.twin.model.count]
        if name in ("add", "extend") and was_added:
            assert fault == "signal" or not np.any(options["mask"])
            return None
        return method(*args)

    def allocation(self, call, args):
        require = keeper._require_memory
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(keeper, "_require_memory", lambda size: require(size + 2**60))
            call(*args)

    def disk(self, call, args):
        def full(*_):
            raise OSError(errno.ENOSPC, "No space")

        self.replay.flush()  # So that the call has blocks to log.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "pwrite", full)
            call(*args)

    def argument(self, call, args):
        leaves, structure = jax.tree.flatten(args)
        if leaves and isinstance(leaves[-1], np.ndarray):
            leaves[-1] = unallocated(leaves[-1])
        call(*structure.unflatten(leaves))

    def signal(self, call, args):
        with handled_by(signal.SIGUSR1, signal.default_int_handler):
            interrupted(lambda: call(*args), self.rng.integers(400), signal.SIGUSR1)

    def fail_another_call(self):
        replay, name = self.replay, self.rng.choice(["run", "batches", "save"])
        self.hits[name] += 1
        with pytest.raises((*FAILED_PROGRAM, OSError)):
            if name == "run":
                replay.run(_fail_late)
            elif name == "batches":
                next(replay.batches(8, prefetch=0, gamma=2.0))
            else:
                replay.save(self.path)


@jax.jit
def _fail_late(state):
    return state, raise_late(jnp.zeros(3))


@pytest.mark.slow
def test_after_a_failure_in_any_call_it_matches_the_list_model(folder, tmp_path):
    buffer = rp.Buffer(32, 2, view=rp.NStep(2, 0.5), sampler=rp.Prioritized())
    twin = Twin(buffer, seed=2, long=70, hides=True)
    for stream in twin.streams:
        stream.screen = True  # Its frames are large enough for a file.
        stream.obs = stream.fresh()
    twin.stream = lambda: type(twin.streams[0])(twin.rng, 1, screen=True)
    twin.model.count = [0, 0]
    replay = rp.Replay(buffer, seed=0, folder=folder)
    replay.init(rp.Transition(**twin.stream().step()))
    (tmp_path / "taken").write_text("")
    twin.buffer = failing = Failing(replay, twin, tmp_path / "taken")
    calls = ["add", "extend", "update", "write", "hide"]
    twin.play([*calls, "clear"] * 2 + calls * 6)
    changes = {"add", "extend", "update_priorities", "write", "set_drawable"}
    faults = {"allocation", "argument", "signal", *["disk"] * bool(folder)}
    assert changes | faults | {"sample", "read", "run", "batches", "save"} <= set(failing.hits)
    replay.close()
    if folder:
        with rp.Replay(buffer, folder=folder) as reopened:
            twin.buffer = ThroughReplay(reopened, None)
            twin.compare()


_SHORT_OF_MEMORY = """
import gc, re, resource, sys, time
import jax, numpy as np, pytest
import jaxreplay as rp

def fails_with_little_memory(call):
    kept = call()
    len(replay), time.sleep(1), gc.collect()  # JAX frees scratch memory a little later.
    (size,) = re.findall(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())
    before, limits = len(replay), resource.getrlimit(resource.RLIMIT_AS)
    replay.add(step)
    resource.setrlimit(resource.RLIMIT_AS, (int(size) * 1024 + 2**27, limits[1]))
    with pytest.raises((MemoryError, ValueError, jax.errors.JaxRuntimeError), match="memory"):
        call()
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert len(replay) == before + 1 and (replay.sample(4).data.obs == 1).all()

obs, no = np.ones((2**14, 1, 2**12), np.float32), np.zeros((2**14, 1), bool)
steps = jax.device_put(rp.Transition(obs, no * 1, no * 1.0, no, no, obs))
step = jax.tree.map(lambda x: np.array(x[0]), steps)
replay = rp.Replay(rp.Buffer(2**14 + 100, mean_episode_length=100), folder=sys.argv[1] or None)
replay.add(step)
replay.sample(4)
replay.add(step)
fails_with_little_memory(lambda: jax.block_until_ready(replay.sample(2**14)))
replay.clear()
steps = steps.replace(next_obs=steps.next_obs.astype(np.float16))  # Its cast needs memory.
fails_with_little_memory(lambda: replay.extend(steps))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the size of the process in /proc.")
def test_a_batch_or_an_extend_that_cannot_be_allocated(folder):
    command = [sys.executable, "-c", _SHORT_OF_MEMORY, folder or ""]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    ended = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert ended.returncode == 0, ended.stderr


def test_a_batch_too_large_for_any_machine_does_not_take_the_waiting_add_with_it():
    replay, row = rp.Replay(rp.Buffer(8)), np.ones((1, 2**17), np.int32)
    for size in 4, 2**24, 2**24:
        replay.add(row)
        with pytest.raises(FAILED_PROGRAM) if size > 4 else contextlib.nullcontext():
            jax.block_until_ready(replay.sample(size))
    assert len(replay) == 3


@pytest.mark.thorough
@pytest.mark.parametrize("donate", [True, False])
def test_an_argument_whose_computation_failed_is_refused(donate, folder):
    buffer = rp.Buffer(8, sampler=rp.Prioritized(), donate=donate)
    with rp.Replay(buffer, folder=folder) as replay:
        replay.add(np.ones((1, 40), np.float32), priority=3.0)
        for call in (
            lambda: replay.update_priorities(replay.newest(), unallocated(jnp.ones(1))),
            lambda: replay.add(unallocated(jnp.ones((1, 40)))),
            lambda: replay.extend(unallocated(jnp.ones((65, 1, 40)))),
        ):
            with pytest.raises(FAILED_PROGRAM, match="memory"):
                call()
        assert len(replay) == 1 and replay.priorities(replay.newest()) == pytest.approx(3, 1e-4)


@dataclasses.dataclass(frozen=True)
class Picky(rp.Uniform):
    """Counts the steps, by a callback that raises at a negative one."""

    def init_state(self, num_envs, capacity):
        return jnp.zeros(num_envs, jnp.int32)

    def on_add(self, pool, added):
        def checked(count, record):
            assert (np.asarray(record) >= 0).all()
            return count

        return jax.pure_callback(checked, pool.state, pool.state, added.record) + 1


@pytest.mark.thorough
def test_a_callback_of_the_sampler_may_raise(folder):
    with rp.Replay(rp.Buffer(200, sampler=Picky()), folder=folder) as replay:
        for sign in 1, -1, 1:
            with pytest.raises(FAILED_PROGRAM) if sign < 0 else contextlib.nullcontext():
                replay.extend(np.full((65, 1, 40), sign, np.int32))
        with pytest.raises(FAILED_PROGRAM):
            replay.add(np.full((1, 40), -1, np.int32))
        assert len(replay) == 130 and (replay.sample(64).data == 1).all()


@pytest.mark.thorough
def test_the_check_for_nans_does_not_drop_a_state():
    replay = rp.Replay(rp.Buffer(8))
    with jax.debug_nans(True):
        for x in 1.0, 2.0, np.nan, np.nan:
            replay.add(x, env=0)
            with contextlib.suppress(FloatingPointError):
                replay.sample(64)
    assert len(replay) == 4


@pytest.mark.thorough
@pytest.mark.parametrize("alias", [False, True])
def test_eager_calls_inside_run_stand_when_the_function_then_raises(alias):
    buffer = rp.Buffer(400, 2, sampler=rp.Prioritized())

    def fail(state):
        state = jax.device_put(state, state.store.cursors.device) if alias else state
        state = buffer.update_priorities(state, buffer.newest(state), 5.0)
        buffer.add(other, pair(0, 0))
        buffer.add(jax.tree.map(lambda x: x, state), pair(3, 4), priority=7.0)
        raise KeyError

    replay, other = rp.Replay(buffer), buffer.init({"x": 0})
    replay.add(pair(1, 2))
    with pytest.raises(KeyError):
        replay.run(fail)
    assert contents(replay) == [[1, 3], [2, 4]]
    np.testing.assert_allclose(replay.priorities(rp.Index(0, np.arange(2))), [5, 7], 1e-4)
    with pytest.raises(TypeError, match=r"must return \(state, result\)"):
        replay.run(lambda state: (state, buffer.add(state, pair(5, 6))))
    assert contents(replay) == [[1, 3, 5], [2, 4, 6]]


def test_the_next_batch_is_refused_inside_run():
    replay = rp.Replay(rp.Buffer(8, 2))
    replay.add(pair(1, 2))
    batches = replay.batches(4)
    with pytest.raises(RuntimeError, match="inside run"):
        replay.run(lambda state: (state, next(batches)))
    assert next(batches).valid.all()


@pytest.mark.thorough
@pytest.mark.parametrize("fail", [raise_late, unallocated])
def test_a_jitted_function_that_donates_nothing_loses_nothing(fail, folder):
    buffer = rp.Buffer(64, sampler=rp.Prioritized())

    @jax.jit
    def learn(state):
        return buffer.update_priorities(state, buffer.newest(state), fail(jnp.ones(1))), None

    with rp.Replay(buffer, folder=folder) as replay:
        replay.extend(np.ones((50, 1, 40), np.float32))
        for _ in range(2):
            with pytest.raises(FAILED_PROGRAM):
                replay.run(learn)
        assert len(replay) == 50
    if folder:
        with rp.Replay(buffer, folder=folder) as replay:
            assert len(replay) == 50


def test_after_the_users_own_donation_fails_it_says_so_and_a_folder_has_the_steps(folder):
    @functools.partial(jax.jit, donate_argnums=0)
    def learn(state):
        return PLAIN.clear(state), raise_late(jnp.ones(1))

    replay = rp.Replay(PLAIN, folder=folder)
    replay.add(pair(1, 2))
    with pytest.raises(FAILED_PROGRAM):
        replay.run(learn if folder else lambda state: jax.block_until_ready(learn(state)))
    with pytest.raises(RuntimeError, match="donated its state, and gave none back"):
        replay.add(pair(0, 0))
    replay.close()
    if folder:
        with rp.Replay(PLAIN, folder=folder) as replay:
            assert contents(replay) == [[1], [2]]
