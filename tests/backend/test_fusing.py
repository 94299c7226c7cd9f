"""Inside the user's `jit`, a small call is one CPU kernel, and gives the same bits as many."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.backend import fusing
from jaxreplay.backend.tracing import has_fixed_duration
from jaxreplay.backend.versions import CAN_FUSE_CALLS

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or not CAN_FUSE_CALLS, reason="Only this CPU compiler can."
)
KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
OBS, ENDS = RNG.random((41, 4, 17), np.float32), RNG.random((40, 4)) < 0.1
STEPS = rp.Transition(OBS[:-1], OBS[1:, :, :6], OBS[1:, :, 7], ENDS, ENDS & False, OBS[1:])
EXAMPLE = jax.tree.map(lambda x: x[0, 0], STEPS)
BUFFER = rp.Buffer(2**16, 4, view=rp.NStep(3))


def is_one_kernel(function, *args):
    return 'inlineable="false"' in jax.jit(function).lower(*args).compile().as_text()


def test_only_small_work_is_fused_also_under_vmap():
    state = jax.eval_shape(BUFFER.init, EXAMPLE)

    def sampling(rows, *axes):
        def sample(state, key):
            return BUFFER.sample(state, key, rows).data.obs

        for _ in axes:
            sample = jax.vmap(sample, (None, 0))
        return sample, state, jax.random.split(KEY, axes) if axes else KEY

    assert is_one_kernel(*sampling(64)) and is_one_kernel(*sampling(64, 8))
    assert not is_one_kernel(*sampling(4096)) and not is_one_kernel(*sampling(64, 8, 8))


def test_a_fused_call_has_a_fixed_duration_and_is_only_for_a_cpu():
    def cycle(state):
        return BUFFER.sample(BUFFER.add(state, jax.tree.map(lambda x: x[0], STEPS)), KEY, 256)

    traced = jax.jit(cycle).trace(jax.eval_shape(BUFFER.init, EXAMPLE))
    assert has_fixed_duration(traced.jaxpr)
    assert 'xla_cpu_small_call="true"' in traced.lower().compile().as_text()
    assert "xla_cpu" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_loop_of_the_users_own_inside_a_fused_call_has_no_fixed_duration():
    @dataclasses.dataclass(frozen=True)
    class Counting(rp.Uniform):
        def init_state(self, num_envs, capacity):
            return jnp.zeros(num_envs, jnp.int32)

        def on_add(self, pool, added):
            return jax.lax.while_loop(lambda x: x[0] < added.newest[0], lambda x: x + 1, pool.state)

    buffer = rp.Buffer(8, sampler=Counting())
    assert not has_fixed_duration(jax.make_jaxpr(buffer.add)(buffer.init(0), np.array([7])))


@pytest.mark.parametrize("envs", [4, 64, 512], ids=["fused", "with a loop over rows", "large"])
def test_adds_in_a_row_and_under_a_cond_are_in_place(envs):
    def add_four(state, step):
        for _ in range(3):
            state = buffer.add(state, step)
        return jax.lax.cond(step.reward[0] > 0, buffer.add, lambda state, _: state, state, step)

    buffer, obs = rp.Buffer(2**15, envs), np.zeros(1024, np.float32)
    example = rp.Transition(obs, np.int32(0), np.float32(0), False, False, obs)
    step = jax.tree.map(lambda x: np.stack([x] * envs), example)
    state = jax.eval_shape(buffer.init, example)
    rp.assert_in_place(jax.jit(add_four, donate_argnums=0), state, step)


@pytest.mark.thorough
def test_the_results_are_the_same_bit_for_bit(monkeypatch):
    buffer = dataclasses.replace(BUFFER, sampler=rp.Prioritized())

    def run():
        def cycle(state, x):
            batch = buffer.sample(state := buffer.add(state, x[0]), x[1], 64)
            return buffer.update_priorities(state, batch.index, batch.data.reward), batch

        jax.clear_caches()
        return jax.lax.scan(cycle, buffer.init(EXAMPLE), (STEPS, jax.random.split(KEY, 40)))

    fused = run()
    monkeypatch.setattr(fusing, "CAN_FUSE_CALLS", False)
    for a, b in zip(*map(jax.tree.leaves, (fused, run())), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
    jax.clear_caches()


def test_an_array_that_a_fused_call_leaves_alone_is_not_copied():
    @dataclasses.dataclass(frozen=True)
    class WithTable(rp.Uniform):
        def init_state(self, num_envs, capacity):
            return jnp.zeros((num_envs, capacity), jnp.float32)

    buffer = dataclasses.replace(BUFFER, sampler=WithTable())
    state, step = buffer.init(EXAMPLE), jax.tree.map(lambda x: x[0], STEPS)
    rp.assert_in_place(jax.jit(buffer.add, donate_argnums=0), state, step)


def test_a_gradient_passes_through_a_fused_call():
    state = BUFFER.extend(BUFFER.init(EXAMPLE), STEPS)
    batch = BUFFER.sample(state, KEY, 8)
    slope = jax.grad(lambda x: BUFFER.sample(state, KEY, 8, gamma=x).data.discount.sum())(1.0)
    assert slope == (batch.data.steps * (batch.data.discount > 0)).sum() > 0


def test_a_symbolic_number_of_seeds_can_be_exported():
    keys = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("seeds"), 2), jnp.uint32)
    buffer = rp.Buffer(8)
    state = buffer.add(buffer.init(0), np.array([7]))
    sample = jax.jit(jax.vmap(lambda key: buffer.sample(state, key, 1).data))
    assert jax.export.export(sample)(keys).call(np.zeros((2, 2), "u4")).tolist() == [[7], [7]]
