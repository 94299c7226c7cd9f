"""Collecting and storing steps from the host, beside a bare loop and a flashbax loop."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as rp
from benchmarks.measuring import Benchmark, Case, Job

NUM_ENVS = 16
CAPACITY = 2**17
STEPS_PER_CHUNK = 256


def make_envs() -> Any:
    """Gymnasium's native CartPole: the faster the envs, the more any overhead shows."""
    return gymnasium.make_vec("CartPole-v1", NUM_ENVS, vectorization_mode="vector_entry_point")


def make_params() -> list[jax.Array]:
    rng = np.random.default_rng(0)
    shapes = (4, 64), (64, 64), (64, 2)
    return [jnp.asarray(0.1 * rng.standard_normal(shape, np.float32)) for shape in shapes]


def policy(params: list[jax.Array], obs: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
    logits = jnp.tanh(jnp.tanh(obs @ params[0]) @ params[1]) @ params[2]
    return jax.random.categorical(key, logits), None


def make_stepper() -> Callable[[], tuple[np.ndarray, ...]]:
    """One step of a plain loop at its best: one dispatch, with the key split inside it."""
    envs, params, key = make_envs(), make_params(), jax.random.key(0)
    obs, _ = envs.reset(seed=0)

    @jax.jit
    def act(params: list[jax.Array], obs: jax.Array, key: jax.Array) -> tuple[jax.Array, ...]:
        key, subkey = jax.random.split(key)
        return policy(params, obs, subkey)[0], key

    def step() -> tuple[np.ndarray, ...]:
        nonlocal obs, key
        before = obs
        action, key = act(params, obs, key)
        action = np.asarray(action)
        obs, reward, terminated, truncated, _ = envs.step(action)
        return before, action, reward, terminated, truncated

    return step


def bare_loop(steps_per_call: int, calls: int) -> Callable[[], None]:
    step = make_stepper()

    def run() -> None:
        for _ in range(steps_per_call * calls):
            step()

    return run


def flashbax_loop(steps_per_call: int, calls: int) -> Callable[[], None]:
    """It stores no `next_obs` and keeps the steps that only reset: less than is done for ours."""
    import flashbax

    step = make_stepper()
    buffer = flashbax.make_flat_buffer(
        CAPACITY, 32, 32, add_sequences=steps_per_call > 1, add_batch_size=NUM_ENVS
    )
    state = jax.jit(buffer.init)(tuple(leaf[0] for leaf in step()))
    add = jax.jit(buffer.add, donate_argnums=0)

    def gather() -> tuple[np.ndarray, ...]:
        if steps_per_call == 1:
            return step()
        rows = [step() for _ in range(steps_per_call)]
        return tuple(np.stack(column, axis=1) for column in zip(*rows, strict=True))

    def run() -> None:
        nonlocal state
        for _ in range(calls):
            state = add(state, jax.device_put(gather()))
        jax.block_until_ready(state)

    return run


def jaxreplay_loop(steps_per_call: int, calls: int, fill: bool = False) -> Callable[[], None]:
    collector, params = rp.Collector(make_envs(), jax.jit(policy), seed=0), make_params()
    buffer = rp.Buffer(CAPACITY, NUM_ENVS)
    state = buffer.init(collector.example(params))

    def run() -> None:
        nonlocal state
        for _ in range(calls):
            if fill:
                state = collector.fill(buffer, state, params, steps_per_call)
            else:
                state = buffer.extend(state, collector.collect(params, steps_per_call))
        jax.block_until_ready(state)

    return run


def chunk_of(make_loop: Callable[[int, int], Callable[[], None]], steps_per_call: int) -> Case:
    """Returns a case whose units are env steps, resets included."""
    calls = max(1, STEPS_PER_CHUNK // steps_per_call)
    run = make_loop(steps_per_call, calls)

    def case() -> int:
        run()
        return calls * steps_per_call * NUM_ENVS

    return case


fill_loop = functools.partial(jaxreplay_loop, fill=True)


def cartpole(small: bool) -> list[Job]:
    loops = {"jaxreplay": jaxreplay_loop, "bare loop": bare_loop, "flashbax loop": flashbax_loop}

    def job(steps: int) -> Iterator[Benchmark]:
        cases = {k: chunk_of(make, steps) for k, make in (loops | {"fill": fill_loop}).items()}
        yield Benchmark(f"{NUM_ENVS} CartPole envs", f"{steps} a call", "collect", cases)

    return [functools.partial(job, steps) for steps in (128, 1)]


def jit_cases(kind: str, steps_per_call: int) -> dict[str, Case]:
    """Collecting with `jit=True`, and with the default setting and a policy that is jitted."""
    from flax import nnx

    act: Any = policy
    params: Any = make_params()
    defaults = {"jax.jit": jax.jit(policy)}
    if kind == "NNX module":
        layers = [nnx.Linear(*weights.shape, rngs=nnx.Rngs(0)) for weights in params]
        params = nnx.Sequential(layers[0], nnx.tanh, layers[1], nnx.tanh, layers[2])
        act = lambda net, obs, key: (jax.random.categorical(key, net(obs)), None)  # noqa: E731
        defaults = {"jax.jit": jax.jit(act), "nnx.jit": nnx.jit(act)}
    elif kind == "random_policy":
        act, params = rp.random_policy(make_envs().single_action_space), None
        defaults = {"default": act}
    calls = max(1, STEPS_PER_CHUNK // steps_per_call)

    def chunk(collector: rp.Collector) -> Case:
        def run() -> int:
            jax.block_until_ready([collector.collect(params, steps_per_call) for _ in range(calls)])
            return calls * steps_per_call

        return run

    collectors = {"jit=True": rp.Collector(make_envs(), act, seed=0, jit=True)}
    collectors |= {name: rp.Collector(make_envs(), f, seed=0) for name, f in defaults.items()}
    return {name: chunk(collector) for name, collector in collectors.items()}


class Screens(gymnasium.vector.VectorEnv):
    """Stacks of four 84x84 frames that cost nothing to make. An episode lasts 200 steps."""

    single_observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    single_action_space = gymnasium.spaces.Discrete(2)
    autoreset_mode, num_envs, period = "NextStep", 32, 201

    def __init__(self) -> None:
        shape = self.num_envs, self.period + 3, 84, 84
        self.frames = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self.time = 0
        return self.frames[:, :4], {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        self.time = time = (self.time + 1) % self.period
        ended = np.full(self.num_envs, time == self.period - 1)
        return self.frames[:, time : time + 4], np.ones(len(ended)), ended, ended & False, {}


@jax.jit
def glance(params: None, obs: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
    return jax.random.categorical(key, obs[:, -1, 0, :2] / 255), None


def flashbax_pixels(steps_per_call: int, capacity: int) -> Case:
    """The flashbax loop puts each stack on the device once, and stores no `next_obs`."""
    import flashbax

    envs, key = Screens(), jax.random.key(0)
    obs, _ = envs.reset()
    flat = flashbax.make_flat_buffer(capacity, 32, 32, add_batch_size=envs.num_envs)
    flat_state = jax.jit(flat.init)((obs[0], np.int32(0), np.float32(0), False, False))
    add = jax.jit(flat.add, donate_argnums=0)

    @jax.jit
    def act(obs: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        key, subkey = jax.random.split(key)
        return glance(None, obs, subkey)[0], key

    def with_flashbax() -> int:
        nonlocal obs, key, flat_state
        for _ in range(steps_per_call):
            sent = jax.device_put(obs)
            action, key = act(sent, key)
            obs, *outcome, _ = envs.step(np.asarray(action))
            flat_state = add(flat_state, (sent, action, *outcome))
        jax.block_until_ready(flat_state)
        return steps_per_call

    return with_flashbax


def our_pixels(steps_per_call: int, capacity: int) -> dict[str, Case]:
    def ours(work: Callable[[rp.Collector, rp.Buffer, Any], Any]) -> Case:
        collector = rp.Collector(Screens(), glance, seed=0)
        buffer = rp.Buffer(capacity, Screens.num_envs, frame_stack=rp.FrameStack(4))
        state = buffer.init(collector.example(None))

        def run() -> int:
            nonlocal state
            state = jax.block_until_ready(work(collector, buffer, state))
            return steps_per_call

        return run

    def extend(collector: rp.Collector, buffer: rp.Buffer, state: Any) -> Any:
        return buffer.extend(state, collector.collect(None, steps_per_call))

    def fill(collector: rp.Collector, buffer: rp.Buffer, state: Any) -> Any:
        return collector.fill(buffer, state, None, steps_per_call)

    def add_each(collector: rp.Collector, buffer: rp.Buffer, state: Any) -> Any:
        return functools.reduce(buffer.add, collector.steps(None, steps_per_call), state)

    def collect(collector: rp.Collector, buffer: rp.Buffer, state: Any) -> Any:
        return collector.collect(None, steps_per_call)

    return {
        "fill": ours(fill),
        "collect and extend": ours(extend),
        "steps and add": ours(add_each),
        "collect alone": ours(collect),
    }


def _pixel_sizes(small: bool) -> tuple[int, int]:
    """Returns the steps in a call and the capacity."""
    return (2, 2**9) if small else (32, 2**13)


def pixels(small: bool) -> Iterator[Benchmark]:
    steps, capacity = _pixel_sizes(small)
    cases = {"flashbax loop": flashbax_pixels(steps, capacity)} | our_pixels(steps, capacity)
    yield Benchmark(f"{Screens.num_envs} Atari envs", f"{steps} a call", "collect", cases)


def policy_jit(small: bool) -> Iterator[Benchmark]:
    for kind in "arrays", "NNX module", "random_policy":
        for steps in (128,) if small else (1, 128):
            yield Benchmark(kind, f"{steps} a call", "collect, by jit", jit_cases(kind, steps))


def main_paths(small: bool) -> Iterator[tuple[str, Case]]:
    for steps in 1, 128:
        yield f"collect and extend: CartPole, {steps} a call", chunk_of(jaxreplay_loop, steps)
        yield f"fill: CartPole, {steps} a call", chunk_of(fill_loop, steps)
    cases = our_pixels(*_pixel_sizes(small))
    for way in "collect and extend", "fill":
        yield f"{way}: Atari stacks", cases[way]
