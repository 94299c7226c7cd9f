"""What is compiled: every call, view and leaf width, on states of several GB."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import gymnasium as gym
import jax
from jax import ShapeDtypeStruct
from jax.sharding import Mesh

import jaxreplay as rp
from benchmarks.accelerators.programs import AXIS, MODES, Program
from benchmarks.peers.flashbax_calls import flashbax_calls
from benchmarks.speed import loops, rollout
from jaxreplay.backend.memory import total_bytes
from jaxreplay.examples import dqn

STATE_BYTES = 3 * 10**9
"""On each device, which is far more than its fast memory."""
ENVS, BATCH = 16, 32
CALLS = ("add", "extend", "sample", "read", "write", "update_priorities")
BRIEF_STEP = "extend, sample and write"
HIDING_STEP = "hide and sample"
VIEWS = (
    rp.NStep(20, sarsa=True, partial=False),
    rp.Sequences(8, burn_in=2),
    rp.Sequences(8, episodes="within", stride=4, time_major=True),
    rp.Sequences(8, episodes="pad"),
    rp.Episodes(16),
)
WINDOW = rp.Window({"obs": [-1, 0], "action": range(16)})
WIDTHS = {
    "float32": (1, 3, 10, 48, 64, 100, 120, 130, 200, 348, 1000),
    "bfloat16": (1, 100, 600),
    "uint8": (1, 17, 100, 400, 7056),
}


class Case(NamedTuple):
    name: str
    mode: str
    make: Callable[[Mesh], Program]
    copies: bool = False
    """It is a mistake, which `assert_in_place` must catch."""
    like_a_cycle: bool = False
    """It may take no more launches than the vector 3-step cycle."""


class Record(NamedTuple):
    """An example, and how its observation is stored."""

    name: str
    example: Any
    frame_stack: Any = None
    compression: Any = None

    def without_next_obs(self) -> "Record":
        example = self.example.replace(next_obs=None)
        return self._replace(name=f"{self.name}, no next_obs", example=example)

    @property
    def storing(self) -> dict[str, Any]:
        return {"frame_stack": self.frame_stack, "compression": self.compression}


def transition(obs: Any, action: Any = None, **extras: Any) -> rp.Transition:
    flag, reward = ShapeDtypeStruct((), bool), ShapeDtypeStruct((), "float32")
    action = ShapeDtypeStruct((), "int32") if action is None else action
    return rp.Transition(obs, action, reward, flag, flag, obs, extras or None)


def floats(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, "float32")


def pixels(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, "uint8")


VECTOR = Record("vector", transition(floats(17), floats(6)))
ATARI = Record("Atari", transition(pixels(4, 84, 84)), rp.FrameStack(4))
COMPRESSED = ATARI._replace(name="Atari, compressed", compression=rp.ChangedTiles(8))
STACKED = Record("(3, 4, 30)", transition(floats(3, 4, 30)), rp.FrameStack(3))
ODD_RECORDS = (
    Record("(84, 84, 4)", transition(pixels(84, 84, 4)), rp.FrameStack(4, axis=-1)),
    Record("(64, 64, 9)", transition(pixels(64, 64, 9)), rp.FrameStack(3, axis=-1)),
    Record("(10, 10, 4) bool", transition(ShapeDtypeStruct((10, 10, 4), bool))),
    Record("(64, 64, 3), compressed", transition(pixels(64, 64, 3)), None, rp.ChangedTiles(4)),
    Record("float32[8268], compressed", transition(floats(8268)), None, rp.ChangedTiles(4)),
    Record("a mask of 4,672", transition(floats(17), mask=ShapeDtypeStruct((4672,), bool))),
    Record("wide extras", transition(floats(17), latent=floats(32, 32), logits=floats(362))),
    Record(
        "a full row", transition(floats(4), floats(30), a=floats(31), b=floats(32), c=floats(9))
    ),
    Record(
        "camera and joints",
        transition({"camera": pixels(3, 48, 48), "joints": floats(7)}),
        {"camera": rp.FrameStack(3), "joints": None},
    ),
)


def of_width(dtype: str, width: int) -> Record:
    """The same leaf as an observation and as an extra."""
    leaf = ShapeDtypeStruct((width,), dtype)
    return Record(f"{dtype}[{width}]", transition(leaf, leaf=leaf))


def capacity_for(record: Record, mode: str) -> int:
    """Steps that fill `STATE_BYTES` of each device, in no round number."""
    probe = rp.Buffer(2**20, ENVS, **record.storing)
    steps = STATE_BYTES * probe.capacity // probe.nbytes(record.example)
    return {"vmap": steps // 3, "sharded": steps * 4}.get(mode, steps)


def batched(shapes: Any, *lead: int) -> Any:
    return jax.tree.map(lambda x: ShapeDtypeStruct((*lead, *x.shape), x.dtype), shapes)


def key_shape() -> Any:
    return jax.eval_shape(jax.random.key, 0)


def buffer_case(record: Record, view: Any, sampler: Any, call: str, mode: str) -> Case:
    """`call` is one of `CALLS`, or one of the steps below that make several."""

    def make(mesh: Mesh) -> Program:
        buffer = rp.Buffer(
            capacity_for(record, mode),
            ENVS,
            view=view,
            sampler=sampler,
            **record.storing,
        )
        state = jax.eval_shape(lambda: buffer.init(record.example))
        buffer = buffer.shard(mesh, AXIS) if mode == "sharded" else buffer
        # A TPU scatters many small rows in another way. Many pixels only take long to compile.
        length = 16 if total_bytes(record.example) < 10_000 else 2
        number = ShapeDtypeStruct((BATCH,), "int32")
        index, error, key = rp.Index(number, number), floats(BATCH), key_shape()
        step, block = batched(record.example, ENVS), batched(record.example, length, ENVS)
        fields = batched({x: getattr(record.example, x) for x in ("action", "extras")}, BATCH)
        mask = ShapeDtypeStruct((length, ENVS), bool)

        def everything(state: Any, step: Any, block: Any, mask: Any, *rest: Any) -> Any:
            key, error, fields = rest
            state = buffer.add(buffer.extend(state, block, mask=mask), step)
            batch = buffer.sample(state, key, BATCH)
            later = buffer.read(state, batch.index.shift(1))
            state = buffer.after(state, later)
            state = buffer.update_priorities(state, batch.index, error, local=True)
            return buffer.write(state, batch.index, fields), (batch, later)

        def cycle(state: Any, step: Any, key: Any) -> Any:
            state = buffer.add(state, step)
            return state, buffer.sample(state, key, BATCH).data

        def written_back(state: Any, block: Any, key: Any) -> Any:
            state = buffer.extend(state, block)
            batch = buffer.sample(state, key, BATCH)
            return buffer.write(state, batch, {"action": 2 * batch.data["action"]}), batch

        def briefly(state: Any, block: Any, key: Any, fields: Any) -> Any:
            state = buffer.extend(state, block)
            batch = buffer.sample(state, key, BATCH)
            return buffer.write(state, batch.index, fields), batch

        def hiding(state: Any, block: Any, mask: Any, key: Any, newest: Any) -> Any:
            state = buffer.extend(state, block, drawable=mask)
            limits = {"newest": newest} if isinstance(sampler, rp.Uniform) else {}
            batch = buffer.sample(state, key, BATCH, **limits)
            first, _ = buffer.episode_bounds(state, batch.index)
            state = buffer.set_drawable(state, first, batch.data.reward.sum() > 0)
            return state, (batch, buffer.num_drawable(state))

        def newest_only(state: Any, block: Any, key: Any, newest: Any) -> Any:
            state = buffer.extend(state, block)
            return state, buffer.sample(state, key, BATCH, newest=newest)

        calls: dict[str, tuple[Any, ...]] = {
            "add": (lambda s, x: (buffer.add(s, x), ()), step),
            "extend": (lambda s, x: (buffer.extend(s, x), ()), block),
            "sample": (lambda s, key: (s, buffer.sample(s, key, BATCH)), key),
            "read": (lambda s, index: (s, buffer.read(s, index)), index),
            "write": (lambda s, *x: (buffer.write(s, *x), ()), index, fields),
            "update_priorities": (
                lambda s, *x: (buffer.update_priorities(s, *x), ()),
                index,
                error,
            ),
            "add and sample": (cycle, step, key),
            "extend, sample and write back": (written_back, block, key),
            BRIEF_STEP: (briefly, block, key, fields),
            HIDING_STEP: (hiding, block, mask, key, ShapeDtypeStruct((), "int32")),
            "newest": (newest_only, block, key, ShapeDtypeStruct((), "int32")),
            "all": (everything, step, block, mask, key, error, fields),
        }
        return Program(calls[call][0], state, calls[call][1:])

    settings = f"{type(view).__name__}, {type(sampler).__name__}"
    return Case(f"{record.name}, {settings}: {call}", mode, make)


def queue_case(record: Record, mode: str) -> Case:
    def make(mesh: Mesh) -> Program:
        queue = rp.Queue(capacity_for(record._replace(frame_stack=None), mode) // 2, ENVS)
        state = jax.eval_shape(lambda: queue.init(record.example))
        if mode != "sharded":
            return Program(lambda s: queue.pop(s, 8, overlap=1, num_envs=4), state, ())
        # A queue has no `shard`: each device runs its own.
        own, spec = rp.Queue(queue.capacity // 4, ENVS // 4), jax.sharding.PartitionSpec(AXIS)
        pop = jax.shard_map(lambda s: own.pop(s, 8), mesh=mesh, in_specs=spec, out_specs=spec)
        return Program(pop, state, ())

    return Case(f"{record.name}, Queue: pop", mode, make)


def archive_case(record: Record, keep: Any, sampler: Any, mode: str) -> Case:
    """Records are offered, drawn and changed. An archive has no `shard`."""

    def make(_: Mesh) -> Program:
        capacity = STATE_BYTES // 3 // total_bytes(record.example)
        archive = rp.Archive(capacity, keep, sampler=sampler)

        def everything(state: Any, records: Any, mask: Any, keys: Any, error: Any) -> Any:
            score = records.reward if keep == "best" else None
            state = archive.add(state, records, keys[0], score=score, mask=mask)
            batch = archive.sample(state, keys[1], BATCH)
            state = archive.update_priorities(state, batch.index, error)
            state = archive.update_scores(state, batch.index, error) if keep == "best" else state
            return archive.write(state, batch.index, {"reward": error}), batch

        offered = batched((record.example, ShapeDtypeStruct((), bool)), ENVS)
        arguments = *offered, batched(key_shape(), 2), floats(BATCH)
        return Program(everything, jax.eval_shape(lambda: archive.init(record.example)), arguments)

    return Case(f"{record.name}, Archive, {keep}, {type(sampler).__name__}: all", mode, make)


def dqn_case(name: str, shape: tuple[int, ...], prioritized: bool) -> Case:
    """The example's own round of learning, with its own settings."""

    def make(_: Mesh) -> Program:
        atari = len(shape) == 3
        settings = dqn.ATARI if atari else dqn.Settings(capacity=10**8)
        obs = pixels(*shape) if atari else floats(*shape)
        envs = SimpleNamespace(
            single_observation_space=obs, single_action_space=gym.spaces.Discrete(6 if atari else 2)
        )
        learner = jax.eval_shape(functools.partial(dqn.make_learner, envs, settings), key_shape())
        buffer = dqn.make_buffer(settings, atari, prioritized)
        state = jax.eval_shape(lambda: buffer.init(transition(obs)))
        arguments = learner, key_shape(), floats()
        return Program(functools.partial(dqn.learn, settings, buffer), state, arguments, 1)

    return Case(f"dqn's learn, {name}{', prioritized' * prioritized}", "alone", make)


def rollout_case(mode: str, reset_pool: int | None) -> Case:
    """Envs step, and their steps are stored and sampled."""

    def make(mesh: Mesh) -> Program:
        envs = rp.Rollout(rollout.ENV, rollout.policy, ENVS, reset_pool=reset_pool)
        buffer = rp.Buffer(capacity_for(VECTOR, mode), ENVS, view=rp.NStep(3))
        state = jax.eval_shape(lambda: buffer.init(VECTOR.example))
        buffer = buffer.shard(mesh, AXIS) if mode == "sharded" else buffer

        def advance(state: Any, before: Any, weights: Any, key: Any) -> Any:
            after, steps = envs.collect(before, weights, 1)
            state = buffer.extend(state, steps)
            return state, (after, buffer.sample(state, key, BATCH))

        before, weights = jax.eval_shape(envs.init, key_shape()), floats(17, 6)
        return Program(advance, state, (before, weights, key_shape()))

    return Case(f"Rollout, reset_pool={reset_pool}: collect and extend", mode, make)


def verdicts() -> Iterator[Case]:
    """Mistakes that copy the storage, and a function that makes its own state and does not."""
    buffer = rp.Buffer(capacity_for(ATARI, "vmap"), ENVS, frame_stack=ATARI.frame_stack)
    state, step = jax.eval_shape(lambda: buffer.init(ATARI.example)), batched(ATARI.example, ENVS)

    def keeps_the_old(state: Any, step: Any) -> Any:
        return buffer.add(state, step), state

    def chooses(state: Any, step: Any) -> Any:
        return jax.lax.cond(step.reward[0] > 0, buffer.add, lambda old, _: old, state, step), ()

    def train(add: Callable[..., Any], key: Any, step: Any) -> Any:
        def turn(state: Any, key: Any) -> Any:
            state = add(state, step)
            return state, buffer.sample(state, key, BATCH).data.obs.mean()

        return key, jax.lax.scan(turn, buffer.init(ATARI.example), jax.random.split(key, 4))[1]

    def made_inside(add: Callable[..., Any]) -> Program:
        return Program(functools.partial(train, add), key_shape(), (step,), 1, made=state)

    for name, mode, program, copies in (
        ("returns the old state too", "alone", Program(keeps_the_old, state, (step,)), True),
        ("adds inside a cond", "vmap", Program(chooses, state, (step,)), True),
        ("calls init", "vmap", made_inside(buffer.add), False),
        ("calls init, adds inside a cond", "vmap", made_inside(lambda *x: chooses(*x)[0]), True),
    ):
        yield Case(f"a function that {name}", mode, lambda _, program=program: program, copies)


def checks(full: bool, turn: int) -> Iterator[Case]:
    """With `full`, every combination. Otherwise modes and records take turns, from `turn`."""
    uniform, prioritized = rp.Uniform(), rp.Prioritized(normalize="buffer")
    turns = itertools.islice(itertools.cycle(MODES), turn, None)

    def modes() -> tuple[str, ...]:
        return MODES if full else (next(turns),)

    for call in CALLS:
        for mode in MODES if full else ("alone",):
            yield buffer_case(VECTOR, rp.NStep(3), prioritized, call, mode)
    for mode in MODES:
        yield buffer_case(VECTOR, rp.NStep(3), prioritized, "all", mode)
        yield queue_case(VECTOR, mode)
        if mode != "sharded":
            yield archive_case(VECTOR, "uniform", uniform if mode == "alone" else prioritized, mode)
    for mode in MODES[:3] if full else ("alone",):
        yield archive_case(ATARI, "best", prioritized, mode)
    for view, sampler in itertools.product(
        (rp.NStep(3), VIEWS[2]), (prioritized, rp.Uniform(maskable=True))
    ):
        for mode in modes():
            yield buffer_case(VECTOR, view, sampler, HIDING_STEP, mode)
    for mode in modes():
        yield buffer_case(VECTOR, VIEWS[2], uniform, "newest", mode)
    for reset_pool in None, 8:
        for mode in MODES if full or reset_pool is None else ("alone",):
            yield rollout_case(mode, reset_pool)
    for mode in modes():
        yield buffer_case(ATARI, rp.NStep(3), prioritized, "all", mode)
        yield queue_case(ATARI, mode)
        yield buffer_case(COMPRESSED, rp.NStep(3), prioritized, "all", mode)
    for view, sampler in zip(VIEWS, itertools.cycle((prioritized, uniform))):
        for mode in modes():
            yield buffer_case(STACKED, view, sampler, BRIEF_STEP, mode)
    logged = VECTOR.without_next_obs()
    camera = Record("96 x 96", transition(pixels(96, 96, 3), floats(7))).without_next_obs()
    for record in VECTOR, logged, camera:
        case = buffer_case(record, WINDOW, uniform, "add and sample", "alone")
        yield case._replace(like_a_cycle=True)
    yield buffer_case(logged, rp.NStep(3), uniform, "add and sample", "alone")
    yield buffer_case(VECTOR, rp.NStep(3), rp.Recency(1000), "add and sample", "alone")
    for mode in modes():
        yield buffer_case(logged, WINDOW, prioritized, "extend, sample and write back", mode)
    for mode in modes():
        yield buffer_case(ATARI.without_next_obs(), rp.Items(), rp.Recency(1000), BRIEF_STEP, mode)
    widths = (of_width(dtype, width) for dtype in WIDTHS for width in WIDTHS[dtype])
    records = [*ODD_RECORDS, *widths]
    for record in records if full else records[turn % 3 :: 3]:
        for mode in modes():
            yield buffer_case(record, rp.Items(), uniform, BRIEF_STEP, mode)
    yield from verdicts()
    for name, shape in (("CartPole", (4,)), ("Atari", (4, 84, 84))):
        for with_priorities in (False, True) if full else (turn % 2 == 0,):
            yield dqn_case(name, shape, with_priorities)


def cycle(maker: Callable[..., Any], workload: Any, task: Any, platform: str) -> Program:
    """The speed benchmark's cycle: an add, a sample and, with priorities, an update."""
    workload = dataclasses.replace(workload, period=1)
    # Seeing no accelerator, flashbax would fall back to the tree that it has for CPUs.
    check = "flashbax.buffers.prioritised_trajectory_buffer.validate_device"
    with mock.patch(check, return_value=True):
        replay = maker(
            workload, task, **({"platform": platform} if maker is flashbax_calls else {})
        )
    step = jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], replay.steps))
    call = functools.partial(loops.cycle, replay)
    return Program(call, jax.eval_shape(replay.init), (step, key_shape()))
