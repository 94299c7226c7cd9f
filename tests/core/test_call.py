"""Calls declared as `docs/architecture.md` says work on one device and on shards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh

import jaxreplay as rp
from jaxreplay.core.call import call
from jaxreplay.core.sharding import INDEX, MASK, Result
from jaxreplay.storage.steps import locate
from tests.helpers import filled

pytestmark = pytest.mark.usefixtures("quick_compiles")


@call(index=INDEX, mask=MASK, returns=Result.BY_ROW)
def age(setup, state, index, mask=None):
    held = locate(state.store, index, mask).held
    return jnp.where(held, state.store.cursor_of(index.env).age(index.position), 0)


@call(index=INDEX, returns=Result.SAME)
def count_held(setup, state, index, *, axis_name):
    held = locate(state.store, index).held.sum()
    return held if axis_name is None else lax.psum(held, axis_name)


@pytest.mark.parametrize(("sharded", "local"), [(False, False), (True, False), (True, True)])
def test_a_new_call_needs_neither_its_optional_arguments_nor_an_axis_name(sharded, local):
    buffer = rp.Buffer(16, 4)
    buffer = buffer.shard(Mesh(jax.devices()[:4], "x"), "x") if sharded else buffer
    state = filled(buffer, np.arange(24).reshape(6, 4))
    index = rp.Index(np.arange(4), np.array([5, 4, 2, 0]))
    assert age(buffer._setup, state, index, local=local).tolist() == [0, 1, 3, 0]
    assert count_held(buffer._setup, state, index, local=local) == 3


def test_a_sampler_without_priorities_loses_no_row_to_another_shard():
    buffer = rp.Buffer(16, 4).shard(Mesh(jax.devices()[:4], "x"), "x")
    state = filled(buffer, np.arange(8).reshape(2, 4))
    index = rp.Index(np.array([3, 2, 1, 0]), 0)
    state = buffer.update_priorities(state, index, np.ones(4), local=True)
    assert buffer.stats(state)["faults"] == 0


@pytest.mark.parametrize(("time_major", "shape"), [(None, (2, 4)), (np.array(True), (4, 2))])
def test_read_all_goes_by_the_truth_of_a_flag(time_major, shape):
    buffer = rp.Buffer(8, 2)
    assert buffer.read_all(buffer.init(0), time_major=time_major).data.shape == shape
