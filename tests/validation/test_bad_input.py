"""Mistakes are named, and leave the state usable."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as rp
from tests.helpers import EXAMPLE, KEY, at, column, episode, filled, held

pytestmark = pytest.mark.usefixtures("quick_compiles")
BUFFER = rp.Buffer(8, 2)
EXTRAS = {"logits": np.zeros(3, np.float32), "byte": np.uint8(0)}
STEP = jax.tree.map(lambda x: np.stack([x, x]), EXAMPLE.replace(extras=EXTRAS))


def extras(**changes):
    return STEP.replace(extras=STEP.extras | changes)


@pytest.mark.parametrize(
    ("record", "options", "error", "message"),
    [
        (
            extras(logits=np.zeros((2, 1))),
            {},
            ValueError,
            r"extras\['logits'\].*\(2, 1\).*\(2, 3\)",
        ),
        (extras(logits=np.zeros(3)), {}, ValueError, "missing leading axis"),
        (extras(more=np.zeros(2)), {}, ValueError, r"extras\['more'\] is not stored"),
        (extras(logits=np.zeros((5, 2, 3))), {}, ValueError, "use extend"),
        (STEP.replace(extras=None), {}, ValueError, r"extras\['logits'\] is missing"),
        (STEP.replace(env_discount=np.ones(2)), {}, ValueError, "env_discount is not stored"),
        (vars(STEP), {}, ValueError, "is a dict, but this buffer stores Transition"),
        (STEP.replace(action=np.full(2, 0.5)), {}, TypeError, "action has dtype float64.*int32"),
        (STEP.replace(action=0.5), {}, TypeError, "action has dtype float"),
        (STEP.replace(action=jnp.ones(2)), {}, TypeError, "action has dtype float32.*int32"),
        (STEP.replace(action=np.full(2, 2**40)), {}, ValueError, "does not fit int32"),
        (STEP.replace(action=np.full(2, 2**31, np.uint32)), {}, ValueError, "does not fit int32"),
        (extras(byte=np.array([1, -1])), {}, ValueError, "holds -1, which does not fit uint8"),
        (extras(byte=jnp.ones(2, int)), {}, TypeError, "int32.*uint8"),
        (STEP.replace(terminated=np.full(2, 0.99)), {}, ValueError, "Flags are bools"),
        (STEP.replace(reward="high"), {}, TypeError, "reward is 'high'"),
        (
            extras(logits=jnp.zeros((2, 1))),
            {},
            ValueError,
            r"extras\['logits'\].*\(2, 1\).*\(2, 3\)",
        ),
        (STEP.replace(action=np.int32(1)), {}, ValueError, "missing leading axis"),
        (STEP, {"mask": np.ones(3, bool)}, ValueError, r"mask has shape \(3,\)"),
        (STEP, {"priority": np.ones((2, 1))}, ValueError, "priority has shape"),
        (STEP, {"env_ids": [1, 1]}, ValueError, "holds 1 more than once"),
        (STEP, {"env_ids": jnp.array([0, 2])}, ValueError, "holds 2, but the envs are 0 to 1"),
        (STEP, {"env_ids": [-1, 0]}, ValueError, "holds -1"),
        (STEP, {"env_ids": [0.0, 1.0]}, TypeError, "must be integers"),
    ],
)
def test_a_bad_add_raises_before_anything_is_donated(record, options, error, message):
    state = BUFFER.init(EXAMPLE.replace(extras=EXTRAS))
    with pytest.raises(error, match=message):
        BUFFER.add(state, record, **options)
    assert BUFFER.size(BUFFER.add(state, STEP)) == 2


def test_ordered_dicts_are_matched_by_key():
    def obs(order, x):
        values = {"a": x + np.zeros(2, np.int32), "b": 10 * x + np.zeros(2, np.int32)}
        return collections.OrderedDict((key, values[key]) for key in order)

    buffer = rp.Buffer(4, frame_stack=collections.OrderedDict(a=rp.FrameStack(2), b=None))
    state = buffer.init(rp.Transition(obs("ba", 0), 0, 0.0, False, False, obs("ab", 0)))
    assert state.store.layout.stacks == (None, rp.FrameStack(2))
    step = rp.Transition(
        obs("ab", np.int32([[1]])), 0, 0.0, False, False, dict(obs("ba", np.int32([[2]])))
    )
    data = held(buffer, buffer.add(state, step))
    assert dict(data.obs) == {"a": [[1, 1]], "b": [[10, 10]]}
    assert dict(data.next_obs) == {"a": [[2, 2]], "b": [[20, 20]]}


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda steps: (steps.episode, steps.held), "steps.episode needs episodes"),
        (lambda steps: (steps.first, steps.held), "steps.first needs episodes"),
        (lambda steps: (steps.remaining(), steps.held), "needs episodes"),
        (lambda steps: (steps.field("reward"), steps.held), "needs episodes"),
        (lambda steps: steps.record(), r"Mine.read returned int32\[4\], but must return a pair"),
        (lambda steps: (steps.record(), True), r"Mine.read returned valid as True.*shape \(4,\)"),
        (lambda steps: (0, steps.window(2).held), r"returned valid as bool\[4, 2\]"),
    ],
)
def test_a_view_that_misreads_plain_records_is_named(read, message):
    view = type("Mine", (rp.custom.View,), {"read": lambda _, steps: read(steps)})()
    buffer = rp.Buffer(4)
    with pytest.raises(ValueError, match=message):
        buffer.sample(filled(buffer, column([1])), KEY, 4, view=view)


def test_python_scalars_lists_and_numeric_flags_are_fine():
    step = rp.Transition([1.5, 2.5], np.array([3, 4]), 1, np.array([0.0, 1.0]), False, [2, 3])
    data = held(BUFFER, BUFFER.add(BUFFER.init(EXAMPLE), step), env=1)
    assert data == rp.Transition([2.5], [4], [1.0], [True], [False], [3.0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rp.Buffer(0), "capacity must be at least 1"),
        (lambda: rp.Buffer(1e6), "capacity must be an int"),
        (lambda: rp.Buffer(8, 0), "num_envs must be at least 1"),
        (lambda: rp.Buffer(8, view=rp.NStep), "must be a view"),
        (lambda: rp.Buffer(8, sampler="uniform"), "must be a sampler"),
        (lambda: rp.Buffer(8, frame_stack=4), "must be a FrameStack"),
        (lambda: rp.Buffer(8, mean_episode_length=0), "mean_episode_length"),
        (lambda: rp.Buffer(8, 4, view=rp.Sequences(3)), "each env holds 2"),
        (lambda: rp.Buffer(8, skip_oldest=-1), "skip_oldest must be at least 0"),
        (lambda: rp.Buffer(8, skip_oldest=8), "after the 8 of skip_oldest, but each env holds 8"),
        (lambda: rp.NStep(0), "n must be at least 1"),
        (lambda: rp.NStep(3, 1.5), "gamma must be from 0 to 1"),
        (lambda: rp.NStep(3, float("nan")), "gamma must be from 0 to 1"),
        (lambda: rp.Sequences(3, episodes="inside"), "must be one of"),
        (lambda: rp.Prioritized(alpha=-1), "alpha must be finite and at least 0"),
        (lambda: rp.Prioritized(normalize="max"), "must be one of"),
        (lambda: rp.Buffer(8, view=rp.NStep(2)).init(0.0), "needs episodes"),
        (lambda: rp.Buffer(8, view=rp.Episodes(2)).init(0.0), "needs episodes"),
        (lambda: rp.Buffer(8, frame_stack=rp.FrameStack(2)).init(0.0), "needs episodes"),
        (lambda: rp.Buffer(8, frame_stack=rp.FrameStack(2)).init(EXAMPLE), "has no axis 0"),
        (lambda: rp.Buffer(8, frame_stack={"a": None}).init(EXAMPLE), "frame_stack has the struct"),
        (
            lambda: rp.Buffer(8, frame_stack=rp.FrameStack(2)).init(
                EXAMPLE.replace(obs=np.zeros(3), next_obs=np.zeros(3))
            ),
            "depth 2 does not divide",
        ),
        (lambda: BUFFER.init(STEP), "without time or env axes"),
        (lambda: BUFFER.init(EXAMPLE.replace(next_obs=0)), "same structure, shapes and dtypes"),
        (lambda: BUFFER.init(EXAMPLE.replace(active=np.ones(2, bool))), "active has shape"),
        (lambda: BUFFER.init({"key": KEY}), "is a PRNG key"),
        (lambda: BUFFER.init({"name": "a"}), r"example\['name'\] has dtype"),
        (lambda: rp.Buffer(2**33, 8).init(0.0), r"[\d,]+ bytes.*int32 indices"),
        (lambda: rp.Buffer(2**29).init(np.zeros(2**20)), r"[\d,]+ bytes.*but the device has"),
    ],
)
def test_a_bad_setting_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, s: b.sample(s, 0, 4), "must be one key"),
        (lambda b, s: b.sample(s, KEY, 0), "batch_size must be at least 1"),
        (lambda b, s: b.sample(s, KEY, 4, gamma=0.9), "no use for gamma"),
        (
            lambda b, s: b.sample(s, KEY, 4, view=rp.NStep(2), horizon=3),
            "horizon must be from 1 to 2",
        ),
        (
            lambda b, s: b.sample(s, KEY, 4, view=rp.NStep(2), gamma=np.float32(2)),
            "gamma must be from 0 to 1",
        ),
        (lambda b, s: b.sample(s, KEY, 4, view=rp.Episodes(2)), "only those are tracked"),
        (lambda b, s: b.read(s, np.arange(2)), "must be an rp.Index"),
        (lambda b, s: b.read(s, at(0, 1), same_episode_as=at(0, 1, 2)), "do not broadcast"),
        (lambda b, s: b.read_all(s, env_ids=[1]), "env_ids must be from 0 to 0"),
        (lambda b, s: b.write(s, at(0), {"obs": np.ones(1)}), r"fields\['obs'\] is not a leaf"),
        (lambda b, s: b.write(s, at(0), {"action": jnp.ones(1)}), "action has dtype float32"),
        (lambda b, s: b.write(s, at(0), {"action": np.ones(2, int)}), r"action has shape \(2,\)"),
        (lambda b, s: b.update_priorities(s, at(0, 1), np.ones((2, 1))), "priority has shape"),
        (lambda b, s: b.update_priorities(s, at(0, 1), None), "priority is None"),
        (lambda b, s: b.future(s, KEY, at(0), max_offset=-1), "max_offset must be"),
        (lambda b, s: b.size(None), "must be what init"),
        (lambda b, s: rp.Buffer(9).size(s), "is for 1 env of 8 steps, not 1 env of 9 steps"),
        (
            lambda b, s: rp.Buffer(8, sampler=rp.Prioritized()).size(s),
            r"made for Uniform\(\), but the buffer's sampler is Prioritized",
        ),
        (lambda b, s: rp.Buffer(8, view=rp.Episodes(2)).size(s), r"made for Items\(\), but"),
        (lambda b, s: rp.Queue(8).size(s), "made for a Buffer, not a Queue"),
        (lambda b, s: b.sample(s, KEY, (2, 0)), "batch_size must be at least 1"),
        (lambda b, s: b.sample(s, KEY, ()), r"batch_size must be an int, but is \(\)"),
        (
            lambda b, s: b.sample(s, jax.random.split(KEY), 4),
            r"with shape \(2,\), but must be one key",
        ),
        (lambda b, s: b.sample(s, KEY, 4, sampler="uniform"), "must be a sampler"),
        (lambda b, s: b.sample(s, KEY, 4, sampler=rp.Prioritized()), "needs a state of its own"),
        (lambda b, s: b.sample(s, KEY, 4, skip_oldest=3), "none of them after the 3 oldest"),
        (lambda b, s: b.priorities(s, at(0)), r"Uniform\(\) keeps no priorities"),
        (
            lambda b, s: b.read(s, rp.Index(jnp.zeros(1), jnp.zeros(1))),
            "index.env has dtype float32",
        ),
        (lambda b, s: b.size(jax.tree.map(lambda x: x[None], s)), "batch of states"),
        (lambda b, s: jax.jit(b.check)(s), "runs on the host"),
        (lambda b, s: jax.jit(b.sample)(s, KEY, 4), "batch_size is traced"),
    ],
)
def test_a_bad_call_is_named(call, message):
    buffer = rp.Buffer(8)
    state = filled(buffer, episode(range(4)))
    with pytest.raises((TypeError, ValueError), match=message):
        call(buffer, state)
    assert buffer.size(state) == 3


@pytest.mark.thorough
@pytest.mark.parametrize("sampler", [rp.Uniform(), rp.Prioritized(normalize="buffer")], ids=str)
def test_nothing_to_sample(sampler):
    buffer = rp.Buffer(8, view=rp.NStep(2), sampler=sampler)
    state = buffer.clear(filled(buffer, episode([np.nan] * 9, [np.nan] * 8)))
    assert not buffer.can_sample(state)
    with pytest.raises(ValueError, match="nothing to sample"):
        buffer.sample(state, KEY, 4)
    batch = jax.jit(lambda s: buffer.sample(s, KEY, 4))(state)
    assert not any(x.any() for x in jax.tree.leaves(batch.replace(index=None)))
    later = buffer.extend(state, episode(range(9)))
    assert not buffer.read(later, batch.index).valid.any()


def test_bad_ids_and_flags_under_a_trace_are_left_out_and_counted():
    buffer = rp.Buffer(8, 4)
    add = jax.jit(lambda s, ids, mask: buffer.add(s, jnp.arange(1, 7), env_ids=ids, mask=mask))
    ids, mask = np.array([1, 1, -1, 4, 3, 3]), np.array([1, 1, 1, 1, 1, 0])
    state = add(buffer.init(0), ids, mask)
    assert [held(buffer, state, env) for env in range(4)] == [[], [], [], [5]]
    with pytest.raises(ValueError, match="4 steps were left out because their env_ids"):
        buffer.check(state)
    state = add(buffer.init(0), np.arange(6), np.array([1, 2, 0, 0, 0, 0]))
    assert buffer.size(state) == 1
    with pytest.raises(ValueError, match="1 steps were left out because a flag"):
        buffer.check(state)


def test_a_donated_state_says_so_and_a_kept_one_goes_on():
    buffer = rp.Buffer(8)
    old = buffer.init(0)
    buffer.extend(old, column([1]))
    with pytest.raises(RuntimeError, match="donated to an earlier call"):
        buffer.size(old)
    assert "donated" in repr(old)
    keeping = rp.Buffer(8, donate=False)
    old = keeping.init(0)
    assert keeping.size(keeping.extend(old, column([1]))) == 1 and keeping.size(old) == 0


@pytest.mark.parametrize(
    ("dtype", "value", "fix"),
    [
        (np.float64, np.array([1e40]), "jax_enable_x64"),
        (np.float32, -1e40, "jax_enable_x64"),
        (np.int64, np.array([2**40]), "jax_enable_x64"),
        (np.float16, [7e4], "wider dtype"),
        (jax.numpy.bfloat16, 1e40, "wider dtype"),
    ],
)
def test_a_number_that_is_too_large_is_refused(dtype, value, fix):
    buffer = rp.Buffer(4)
    state = buffer.init(np.zeros((), dtype))
    with pytest.raises(ValueError, match=f"does not fit.*{fix}"):
        buffer.add(state, value)
    assert buffer.size(state) == 0


def test_an_infinity_is_stored_as_it_is():
    buffer = rp.Buffer(4)
    state = buffer.add(buffer.init(0.0), np.array([-np.inf]))
    assert buffer.read(state, rp.Index(0, 0)).data == -np.inf


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn"])
def test_numbers_of_less_than_a_byte_are_refused_by_init(dtype):
    with pytest.raises(TypeError, match="8 bits or more"):
        rp.Buffer(4).init({"x": jax.ShapeDtypeStruct((3,), dtype)})
