"""XLA does not see through the operations that only steer it. Without them calls are much slower.

Each test compiles one small program with the hint and one without, to show that it can fail.
`make accelerators` counts the launches that those for a GPU save.
"""

import math
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxreplay as rp
from jaxreplay.backend import hlo, indexing, ordering
from jaxreplay.backend.fusing import SERIAL
from jaxreplay.backend.memory import tiling_for
from jaxreplay.backend.ordering import reduce_serially
from jaxreplay.backend.versions import KEEPS_CPU_BARRIERS, SPLITS_UPDATES

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="These steer a CPU.")
NUMBERS, TABLE = jnp.arange(256), jnp.zeros((4096, 64), jnp.uint32)


def kernels(function, *args):
    """The operations in each kernel of the compiled program."""
    computations = hlo.parse(jax.jit(function).lower(*args).compile().as_text())
    *_, entry = computations.values()

    def operations(x):
        inner = computations.get(x.computation("calls"), ())
        return {x.operation}.union(*map(operations, inner))

    return [operations(x) for x in entry if x.operation not in hlo.NO_WORK]


def test_a_materialized_value_is_computed_once():
    def times_computed(hint):
        def two_uses(x):
            shared = hint(x ^ 5)
            return indexing.take(TABLE, shared), shared * 3

        return sum("xor" in kernel for kernel in kernels(two_uses, NUMBERS))

    assert times_computed(lambda x: x) == 2
    assert times_computed(ordering.materialize_on_cpu) == times_computed(ordering.materialize) == 1


def test_an_address_is_kept_out_of_its_gather():
    def is_fused(hint):
        found = kernels(lambda table, x: indexing.take(table, hint(x ^ 5)), TABLE, NUMBERS)
        return any({"xor", "gather"} <= kernel for kernel in found)

    assert is_fused(lambda x: x) and not is_fused(ordering.prevent_fusion_on_cpu)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.float32, jnp.bfloat16])
def test_an_ordered_value_still_depends_on_the_read(dtype):
    def waits(hint):
        def after_a_read(table, x):
            return hint(x, [indexing.take(table, x)])

        return any("gather" in k for k in kernels(after_a_read, TABLE.astype(dtype), NUMBERS))

    assert waits(ordering.ordered_after) and not waits(lambda x, reads: x + 0 * reads[0].size)


def test_columns_are_stacked_in_one_kernel():
    def stacked(stack):
        return kernels(lambda x: stack([x ^ k for k in range(1, 11)]), NUMBERS)

    assert len(stacked(ordering.stack_columns)) == 1


def test_a_long_reduction_is_not_cut_into_windows():
    def is_cut(reduce):
        return any("reduce-window" in k for k in kernels(reduce, TABLE.reshape(8, -1)))

    assert is_cut(lambda x: lax.reduce(x, np.uint32(0), lax.bitwise_or, (1,)))
    assert not is_cut(lambda x: reduce_serially(x, lax.bitwise_or, (1,)))


@pytest.mark.skipif(os.cpu_count() == 1, reason="There are no threads to split a kernel among.")
def test_a_small_gather_from_a_large_array_stays_on_one_thread():
    tiling = tiling_for(16, np.uint32)
    table = jnp.zeros(tiling.shape(2**16), jnp.uint32)

    def is_split(function, options=None):
        compiled = jax.jit(function, compiler_options=options).lower(table, NUMBERS[:128]).compile()
        return 'outer_dimension_partitions":["' in compiled.as_text()

    def plain(table, x):
        return indexing.take(table, x) + 1

    assert is_split(plain) and not is_split(plain, SERIAL)
    assert is_split(lambda table, x: indexing.gather_rows(table, tiling, x) + 1) == SPLITS_UPDATES


def test_serial_gathers_give_the_same_rows_under_vmap():
    table, tiling = jnp.arange(2**17, dtype=jnp.uint32).reshape(-1, 4), tiling_for(4, np.uint32)
    numbers = (NUMBERS * 127).reshape(2, -1)

    def rows(table, x):
        return indexing.gather_rows(table, tiling, x)

    np.testing.assert_array_equal(jax.jit(rows)(table, numbers[1]), table[numbers[1]])
    np.testing.assert_array_equal(jax.vmap(rows, (None, 0))(table, numbers), table[numbers])
    both = jax.vmap(rows, (0, None))(jnp.stack([table, table + 1]), numbers[1])
    np.testing.assert_array_equal(both[1], table[numbers[1]] + 1)


def test_short_rows_of_a_large_array_are_touched_before_they_are_copied():
    def passes(rows):
        tiling = tiling_for(16, np.uint32)
        table = jnp.zeros(tiling.shape(rows), jnp.uint32)
        found = kernels(lambda table, x: indexing.gather_rows(table, tiling, x), table, NUMBERS)
        return sum("gather" in kernel for kernel in found)

    assert (passes(2**10), passes(2**16)) == (1, 2)


@pytest.mark.skipif(not KEEPS_CPU_BARRIERS, reason="An older XLA fuses across a barrier.")
@pytest.mark.parametrize("time_major", [False, True])
def test_each_large_leaf_of_a_batch_is_written_once_and_in_whole_rows(time_major):
    view = rp.Sequences(16, time_major=time_major, next_obs=False)
    buffer, picture = rp.Buffer(512, view=view), np.zeros((25, 25, 3), np.uint8)
    example = rp.Transition(picture, 0, 0.0, False, False, picture, extras=np.zeros(700, "f4"))
    sample = jax.jit(lambda state: buffer.sample(state, jax.random.key(0), 64))
    text = sample.lower(jax.eval_shape(buffer.init, example)).compile().as_text()
    made = re.findall(r"= (\w+\[[\d,]+\])\S* (?:fusion|copy)\(", text[text.index("ENTRY") :])
    large = [x for x in made if math.prod(map(int, re.findall(r"[\[,](\d+)", x))) >= 1024 * 700]
    assert sorted(large) == ["f32[1024,700]", "u8[1024,1875]"]


@pytest.mark.skipif(not KEEPS_CPU_BARRIERS, reason="An older XLA fuses across a barrier.")
def test_only_pictures_that_are_stored_whole_end_a_kernel():
    """Tiles would be unpacked ten times as slowly, and channels be joined three times."""

    def has_barrier(**storing):
        buffer, picture = rp.Buffer(512, **storing), np.zeros((84, 84), np.uint8)
        state = jax.eval_shape(buffer.init, rp.Transition(picture, 0, 0.0, False, False, picture))
        sample = jax.jit(lambda state: buffer.sample(state, jax.random.key(0), 512))
        return "optimization_barrier" in sample.lower(state).as_text()

    assert has_barrier() and has_barrier(frame_stack=rp.FrameStack(4))
    assert not has_barrier(compression=rp.ChangedTiles(2))
    assert not has_barrier(frame_stack=rp.FrameStack(4, axis=-1))
