"""A turn of a training loop for each feature: with our calls, and with a peer's.

The peer is flashbax where it has the feature, and otherwise plain JAX. Each of a peer's calls is
jitted and donates its state. A turn returns all that a learner would use.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as rp
from benchmarks.wide import by_hand
from benchmarks.wide.by_hand import donating
from benchmarks.wide.shapes import TURNS, Shape, stream
from benchmarks.workloads import ALPHA, BETA, GAMMA

Turn = Callable[[Any, Any, jax.Array], tuple[Any, Any]]
"""Takes the state, a turn's input and a key. Returns the state and the result."""


class Side(NamedTuple):
    make_state: Callable[[], Any]
    """It returns a state that is full."""
    inputs: Any
    """`[TURNS, ...]` NumPy arrays."""
    turn: Turn
    buffer: rp.Buffer | None = None
    """The buffer that `turn` calls, if any. It takes a stand-in for that as `buffer=`."""


Sides = dict[str, Side]
"""Ours first."""


def _by_turn(steps: Any, shape: Shape) -> Any:
    if shape.added == 1:
        return steps
    return jax.tree.map(lambda x: x.reshape(TURNS, shape.added, *x.shape[1:]), steps)


def _example(steps: Any) -> Any:
    return jax.tree.map(lambda x: x[0, 0], steps)


def _plain(steps: rp.Transition) -> dict[str, Any]:
    names = "obs", "action", "reward", "extras"
    return {name: getattr(steps, name) for name in names} | {"done": steps.terminated}


def _filler(shape: Shape, init: Callable[[], Any], add: Any, inputs: Any) -> Callable[[], Any]:
    def fill(inputs: Any) -> Any:
        def add_next(turn: jax.Array, state: Any) -> Any:
            return add(state, jax.tree.map(lambda x: x[turn % TURNS], inputs))

        laps = shape.steps_per_env // (TURNS * shape.added) + 1
        return jax.lax.fori_loop(0, laps * TURNS, add_next, init())

    return lambda: jax.jit(fill)(inputs)


def _ours(shape: Shape, steps: Any, learn: Turn, **settings: Any) -> Side:
    """A turn that adds, and then calls `learn(buffer, state, key)`."""
    buffer, inputs = rp.Buffer(shape.capacity, shape.envs, **settings), _by_turn(steps, shape)
    name = "add" if shape.added == 1 else "extend"

    def turn(state: Any, new: Any, key: jax.Array, buffer: Any = buffer) -> tuple[Any, Any]:
        return learn(buffer, getattr(buffer, name)(state, new), key)

    fill = _filler(shape, lambda: buffer.init(_example(steps)), getattr(buffer, name), inputs)
    return Side(fill, inputs, turn, buffer)


def _priorities(reward: jax.Array, weight: jax.Array) -> jax.Array:
    # Using the weight spares flashbax a copy of its tree.
    return reward.reshape(len(reward), -1)[:, 0] + 0.1 + 1e-6 * weight


def _flashbax(
    shape: Shape, steps: Any, length: int, read: Any, priorities: Any = None, period: int = 1
) -> Side:
    """`read` turns its windows `[batch, length]` into the result, and `priorities` scores that."""
    import flashbax as fbx

    settings = {"add_batch_size": shape.envs, "max_length_time_axis": shape.steps_per_env}
    settings |= {"sample_batch_size": shape.batch, "sample_sequence_length": length}
    settings |= {"min_length_time_axis": length, "period": period}
    with warnings.catch_warnings(action="ignore"):
        if priorities:
            settings |= {"priority_exponent": ALPHA, "device": jax.default_backend()}
            buffer = fbx.make_prioritised_trajectory_buffer(**settings)
        else:
            buffer = fbx.make_trajectory_buffer(**settings)

    @donating
    def add(state: Any, new: Any) -> Any:
        by_env = (lambda x: x[:, None]) if shape.added == 1 else (lambda x: x.swapaxes(0, 1))
        return buffer.add(state, jax.tree.map(by_env, new))

    @jax.jit
    def sample(state: Any, key: jax.Array) -> Any:
        batch = buffer.sample(state, key)
        if not priorities:
            return read(batch.experience)
        weight = batch.probabilities**-BETA
        return read(batch.experience), batch.indices, weight / weight.max()

    update = priorities and donating(buffer.set_priorities)

    def turn(state: Any, new: Any, key: jax.Array) -> tuple[Any, Any]:
        batch = sample(state := add(state, new), key)
        if priorities:
            data, index, weight = batch
            state = update(state, index, priorities(data["reward"], weight))
        return state, batch

    inputs = _by_turn(steps, shape)
    return Side(_filler(shape, lambda: buffer.init(_example(steps)), add, inputs), inputs, turn)


def _ring(shape: Shape, steps: Any, learn: Callable[..., Any]) -> Side:
    def init() -> by_hand.Ring:
        return by_hand.Ring.of(_example(steps), shape.envs, shape.steps_per_env)

    def turn(ring: Any, new: Any, key: jax.Array) -> tuple[Any, Any]:
        return learn(by_hand.add(ring, new), key)

    return Side(_filler(shape, init, by_hand.add, steps), steps, turn)


def _sampling(shape: Shape, names: str, priorities: Any = None) -> Turn:
    def learn(buffer: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        batch = buffer.sample(state, key, shape.batch)
        data = {name: getattr(batch.data, name) for name in names.split()} if names else batch.data
        if not priorities:
            return state, data
        state = buffer.update_priorities(
            state, batch.index, priorities(data["reward"], batch.weight)
        )
        return state, (data, batch.index, batch.weight)

    return learn


def _first_step(window: Any) -> Any:
    return jax.tree.map(lambda x: x[:, 0], window)


def _three_steps(window: dict[str, Any]) -> dict[str, Any]:
    reward, discount = 0.0, 1.0
    for k in range(3):
        reward += discount * window["reward"][:, k]
        discount *= GAMMA * (1 - window["done"][:, k])
    first = _first_step({name: window[name] for name in ("obs", "action", "extras")})
    next_obs = jax.tree.map(lambda x: x[:, -1], window["obs"])
    return first | {"reward": reward, "discount": discount, "next_obs": next_obs}


def records(shape: Shape) -> Sides:
    steps = _plain(stream(shape))
    ours = _ours(shape, steps, _sampling(shape, ""))
    return {"jaxreplay": ours, "flashbax": _flashbax(shape, steps, 1, _first_step)}


def transitions(shape: Shape, prioritized: bool = False, stacked: bool = False) -> Sides:
    steps, priorities = stream(shape, stacked=stacked), prioritized and jax.jit(_priorities)
    settings: dict[str, Any] = {"view": rp.NStep(3, GAMMA)}
    if prioritized:
        settings["sampler"] = rp.Prioritized(ALPHA, BETA)
    if stacked:
        settings["frame_stack"] = dict.fromkeys(steps.obs) | {"leaf00": rp.FrameStack(4)}
    learn = _sampling(shape, "obs action extras reward discount next_obs", priorities)
    return {
        "jaxreplay": _ours(shape, steps, learn, **settings),
        "flashbax": _flashbax(shape, _plain(steps), 4, _three_steps, priorities),
    }


def sequences(shape: Shape, prioritized: bool = False) -> Sides:
    steps, priorities = stream(shape), prioritized and jax.jit(_priorities)
    stride = shape.length // 2 if prioritized else 1
    view = rp.Sequences(shape.length, stride=stride, next_obs=False)
    sampler = rp.Prioritized(ALPHA, BETA) if prioritized else rp.Uniform()
    learn = _sampling(shape, "obs action extras reward terminated", priorities)
    return {
        "jaxreplay": _ours(shape, steps, learn, view=view, sampler=sampler),
        "flashbax": _flashbax(shape, _plain(steps), shape.length, lambda x: x, priorities, stride),
    }


def hiding(shape: Shape) -> Sides:
    """Each turn hides or shows its batch's rows. flashbax can only give them a low priority."""
    steps, shown = _plain(stream(shape)), jax.jit(lambda reward: reward > 0.01)
    priorities = jax.jit(lambda reward, weight: shown(reward) + 1e-6 * weight)

    def learn(buffer: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        batch = buffer.sample(state, key, shape.batch)
        return buffer.set_drawable(state, batch.index, shown(batch.data["reward"])), batch.data

    return {
        "jaxreplay": _ours(shape, steps, learn, sampler=rp.Uniform(maskable=True)),
        "flashbax": _flashbax(shape, steps, 1, _first_step, priorities),
    }


def queue(shape: Shape) -> Sides:
    import flashbax as fbx

    steps, slots = _plain(stream(shape)), 4 * shape.added
    ours, inputs = rp.Queue(slots * shape.envs, shape.envs), _by_turn(steps, shape)
    theirs = fbx.make_trajectory_queue(slots, shape.envs, shape.added, shape.added)
    add = donating(lambda state, x: theirs.add(state, jax.tree.map(lambda y: y.swapaxes(0, 1), x)))
    pop = donating(theirs.sample)

    def our_turn(state: Any, new: Any, _: jax.Array) -> tuple[Any, Any]:
        state, batch = ours.pop(ours.extend(state, new), shape.added)
        return state, batch.data

    def their_turn(state: Any, new: Any, _: jax.Array) -> tuple[Any, Any]:
        state, batch = pop(add(state, new))
        return state, batch.experience

    return {
        "jaxreplay": Side(lambda: ours.init(_example(steps)), inputs, our_turn),
        "flashbax": Side(jax.jit(lambda: theirs.init(_example(steps))), inputs, their_turn),
    }


def _beside_ring(
    shape: Shape, steps: Any, learn: Turn, sample: Any, *options: Any, **settings: Any
) -> Sides:
    """The peer calls `sample(ring, key, batch, *options)`."""
    plain = _plain(steps) if isinstance(steps, rp.Transition) else steps
    if sample is by_hand.hindsight:
        plain |= {"next_obs": steps.next_obs}
    peer = _ring(shape, plain, lambda ring, key: (ring, sample(ring, key, shape.batch, *options)))
    return {"jaxreplay": _ours(shape, steps, learn, **settings), "plain JAX": peer}


def windows(shape: Shape) -> Sides:
    def learn(buffer: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        batch = buffer.sample(state, key, shape.batch)
        return state, (batch.data, batch.is_pad["action"])

    steps = stream(shape).replace(next_obs=None)
    view = rp.Window({"obs": [-1, 0], "action": range(shape.length)})
    return _beside_ring(shape, steps, learn, by_hand.window, shape.length, view=view)


def padded_sequences(shape: Shape) -> Sides:
    learn = _sampling(shape, "obs action extras reward terminated valid")
    view = rp.Sequences(shape.length, episodes="pad", next_obs=False)
    peer = by_hand.padded_sequences, shape.length
    return _beside_ring(shape, stream(shape), learn, *peer, view=view)


def recency(shape: Shape) -> Sides:
    steps, half_life = _plain(stream(shape)), shape.steps_per_env / 4
    learn, sampler = _sampling(shape, ""), rp.Recency(half_life)
    return _beside_ring(shape, steps, learn, by_hand.recent, half_life, sampler=sampler)


def hindsight(shape: Shape) -> Sides:
    reach = min(50, shape.steps_per_env - 1)
    options = {"reward_fn": by_hand.goal_reward, "max_offset": reach}

    def learn(buffer: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        batch = buffer.sample(state, key, shape.batch)
        return state, rp.hindsight(buffer, state, key, batch, **options).data

    steps = stream(shape, goals=True)
    return _beside_ring(shape, steps, learn, by_hand.hindsight, reach)


def writing(shape: Shape) -> Sides:
    steps, changed = _plain(stream(shape)), jax.jit(lambda action: 1 - action)

    def ours(buffer: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        batch = buffer.sample(state, key, shape.batch)
        return buffer.write(state, batch, {"action": changed(batch.data["action"])}), batch.data

    def theirs(ring: Any, key: jax.Array) -> tuple[Any, Any]:
        data, index = by_hand.sample(ring, key, shape.batch)
        return by_hand.write_actions(ring, index, changed(data["action"])), data

    return {"jaxreplay": _ours(shape, steps, ours), "plain JAX": _ring(shape, steps, theirs)}


def reservoir(shape: Shape) -> Sides:
    steps, archive = _plain(stream(shape)), rp.Archive(shape.capacity)

    def empty() -> by_hand.Reservoir:
        rows = jax.tree.map(lambda x: jnp.zeros((shape.capacity, *x.shape[2:]), x.dtype), steps)
        return by_hand.Reservoir(rows, jnp.int32(0))

    def side(init: Any, add: Any, sample: Any) -> Side:
        def turn(state: Any, new: Any, key: jax.Array) -> tuple[Any, Any]:
            state = add(state, new, key)
            return state, sample(state, key, shape.batch)

        fill = _filler(shape, init, lambda *x: add(*x, jax.random.key(0)), steps)
        return Side(fill, steps, turn)

    ours = lambda: archive.init(_example(steps)), archive.add, lambda *x: archive.sample(*x).data
    return {
        "jaxreplay": side(*ours),
        "plain JAX": side(empty, by_hand.offer, by_hand.sample_reservoir),
    }


def _without_state(inputs: Any, ours: Any, theirs: Any) -> Sides:
    """Each is a function of a turn's input and a key."""

    def side(function: Any) -> Side:
        return Side(tuple, inputs, lambda state, *x: (state, function(*x)))

    return {"jaxreplay": side(ours), "plain JAX": side(theirs)}


def _rewards_and_values(shape: Shape) -> Any:
    steps = _by_turn(stream(shape), shape)
    rollout = rp.Trajectory(None, None, steps.reward, steps.terminated, steps.truncated, None)
    return rollout, steps.action[..., 0].copy(), steps.action[..., 1].copy()


def gae(shape: Shape) -> Sides:
    return _without_state(
        _rewards_and_values(shape),
        lambda x, _: rp.gae(*x, gamma=GAMMA, lam=0.95),
        lambda x, _: by_hand.gae(*x, GAMMA, 0.95),
    )


def nstep_returns(shape: Shape) -> Sides:
    return _without_state(
        _rewards_and_values(shape)[:2],
        lambda x, _: rp.nstep_returns(*x, n=5, gamma=GAMMA),
        lambda x, _: by_hand.nstep_returns(*x, 5, GAMMA),
    )


def minibatches(shape: Shape) -> Sides:
    return _without_state(
        _by_turn(_plain(stream(shape)), shape),
        lambda x, key: rp.minibatches(key, x, num_minibatches=4, batch_axes=2),
        lambda x, key: by_hand.minibatches(key, x, 4),
    )


def mix(shape: Shape) -> Sides:
    """It mixes two batches of as many rows as there are envs."""
    steps = _plain(stream(shape))
    number, ones = np.zeros((TURNS, shape.envs), np.int32), steps["reward"]
    batch = rp.Batch(steps, rp.Index(number, number), ones, ones, steps["done"])

    def used(batch: rp.Batch) -> Any:
        return batch.data, batch.index, batch.weight

    def ours(batches: Any, key: jax.Array) -> Any:
        mixed, source = rp.mix(key, *batches)
        return used(mixed), source

    batches = batch, jax.tree.map(lambda x: x[::-1].copy(), batch)
    return _without_state(batches, ours, lambda x, key: by_hand.mix(key, *map(used, x)))


def normalizer(shape: Shape) -> Sides:
    obs = jax.tree.map(lambda x: x.astype(np.float32), stream(shape).obs)

    def ours(old: rp.Normalizer, x: Any, _: jax.Array) -> tuple[Any, Any]:
        return (new := old.update(x)), new.normalize(x)

    def theirs(old: by_hand.Moments, x: Any, _: jax.Array) -> tuple[Any, Any]:
        return (new := by_hand.update_moments(old, x)), by_hand.normalize(new, x)

    def no_moments() -> by_hand.Moments:
        mean, variance = (jax.tree.map(jnp.zeros_like, _example(obs)) for _ in range(2))
        return by_hand.Moments(jnp.zeros((), jnp.float32), mean, variance)

    return {
        "jaxreplay": Side(lambda: rp.Normalizer.init(_example(obs)), obs, ours),
        "plain JAX": Side(no_moments, obs, theirs),
    }


class Feature(NamedTuple):
    sides: Callable[[Shape], Sides]
    long_rows: bool = False
    long_adds: bool = False
    images: bool = False
    in_replay: bool = True


FEATURES = {
    "plain records": Feature(records),
    "3-step": Feature(transitions),
    "3-step from rollouts": Feature(transitions, long_adds=True),
    "prioritized 3-step": Feature(functools.partial(transitions, prioritized=True)),
    "frame stacks": Feature(functools.partial(transitions, stacked=True), images=True),
    "sequences": Feature(sequences, long_rows=True),
    "prioritized sequences": Feature(functools.partial(sequences, prioritized=True), True, True),
    "padded sequences": Feature(padded_sequences, long_rows=True),
    "`Window`": Feature(windows, long_rows=True),
    "`Recency`": Feature(recency),
    "`set_drawable`": Feature(hiding),
    "`write`": Feature(writing),
    "`hindsight`": Feature(hindsight, in_replay=False),
    "`Queue`": Feature(queue, long_adds=True, in_replay=False),
    "`Archive`": Feature(reservoir, in_replay=False),
    "`gae`": Feature(gae, long_adds=True, in_replay=False),
    "`nstep_returns`": Feature(nstep_returns, long_adds=True, in_replay=False),
    "`minibatches`": Feature(minibatches, long_adds=True, in_replay=False),
    "`mix`": Feature(mix, in_replay=False),
    "`Normalizer`": Feature(normalizer, in_replay=False),
}
