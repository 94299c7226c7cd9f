"""`hindsight`: relabels a batch with goals that its episodes achieved."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay.backend import devices
from jaxreplay.backend.bits import expand, zero_unless
from jaxreplay.backend.random import fraction_from_bits
from jaxreplay.buffer import Buffer
from jaxreplay.core.base import setup_of
from jaxreplay.core.state import State
from jaxreplay.policies.calling import accepts_arguments
from jaxreplay.records import (
    Batch,
    Index,
    NStepTransition,
    PyTree,
    Trajectory,
    Transition,
    stale_unless,
)
from jaxreplay.storage.steps import Steps, held_earlier_in_episode
from jaxreplay.validation.arguments import check_key
from jaxreplay.validation.settings import check_choice, check_range
from jaxreplay.views.base import Items, View
from jaxreplay.views.nstep import NStep, finite_where_unused, fold
from jaxreplay.views.sequences import Sequences
from jaxreplay.views.spans import window_of

ACHIEVED_KEY, DESIRED_KEY = "achieved_goal", "desired_goal"


@dataclasses.dataclass(frozen=True)
class GoalFunctions:
    """Gets and sets an observation's goal, by the keys or functions passed to `hindsight`."""

    achieved_key: str
    desired_key: str
    achieved_fn: Callable[[PyTree], PyTree] | None
    with_goal_fn: Callable[[PyTree, PyTree], PyTree] | None
    with_step: bool

    def __post_init__(self) -> None:
        if self.achieved_fn is not None and self.achieved_key != ACHIEVED_KEY:
            raise ValueError("hindsight: achieved_fn replaces achieved_key, so pass only one.")
        if self.with_goal_fn is not None and self.desired_key != DESIRED_KEY:
            raise ValueError("hindsight: with_goal_fn replaces desired_key, so pass only one.")

    def achieved(self, obs: PyTree) -> PyTree:
        """Returns the goal that `obs` achieved."""
        if self.achieved_fn is None:
            return _entry(obs, self.achieved_key, "achieved_key", "achieved_fn(obs)")
        achieved = _call("achieved_fn", self.achieved_fn, obs=obs)
        if not jax.tree.leaves(achieved):
            raise TypeError(f"hindsight: achieved_fn returned {achieved}, but must return a goal.")
        return achieved

    def with_goal(self, obs: PyTree, goal: PyTree) -> PyTree:
        """Returns `obs` with `goal` in place of its own."""
        if self.with_goal_fn is not None:
            copy = jax.tree.map(lambda x: x, obs)  # It may assign to a dict's entry.
            new = _call("with_goal_fn", self.with_goal_fn, obs=copy, goal=goal)
            return _cast_like("with_goal_fn", new, obs, "the observation")
        old = _entry(obs, self.desired_key, "desired_key", "with_goal_fn(obs, goal)")
        if _shapes(goal) != _shapes(old):
            raise ValueError(
                f"hindsight: an achieved goal has shape {_shapes(goal)}, but "
                f"obs[{self.desired_key!r}] has shape {_shapes(old)}. Make them match with "
                "achieved_fn=, or set the goal with with_goal_fn=."
            )
        new = jax.tree.map(lambda a, b: a.astype(b.dtype), goal, old)
        kind: Any = type(obs)
        return kind({**obs, self.desired_key: new})

    def recompute(
        self, field: str, fn: Callable[..., Any], step: Transition, goal: PyTree
    ) -> Array:
        """Recomputes the step's `reward` or `terminated` with `fn`, as if its goal were `goal`."""
        name, arguments = f"{field}_fn", {"achieved": self.achieved(step.next_obs), "goal": goal}
        if self.with_step:
            arguments["step"] = step
        advice = " With with_step=True, and only then, reward_fn and terminated_fn get the step."
        new = _call(name, fn, advice, **arguments)
        return _cast_like(name, new, getattr(step, field), f"the stored {field}")


def _entry(obs: PyTree, key: str, key_option: str, function: str) -> PyTree:
    if not isinstance(obs, Mapping) or key not in obs:
        raise ValueError(
            f"hindsight: obs must be a dict with the entry {key!r}, but has shape {_shapes(obs)}. "
            f"Name your entry with {key_option}=, or for any other observation pass {function}."
        )
    return obs[key]


def _call(name: str, fn: Callable[..., Any], advice: str = "", /, **arguments: PyTree) -> PyTree:
    """Calls `fn` with `arguments` by position, and explains the error if it cannot take them."""
    try:
        return fn(*arguments.values())
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"hindsight: {name} must be JAX code, but it needs the value of an array, as NumPy, "
            "`if` and an env's own compute_reward do. Write it with jax.numpy and jnp.where."
        ) from error
    except TypeError as error:
        if accepts_arguments(fn, len(arguments), unwrap=True):
            raise
        raise TypeError(
            f"hindsight: {name} must take ({', '.join(arguments)}), but {error}.{advice}"
        ) from error


def _cast_like(name: str, new: PyTree, old: PyTree, what: str) -> PyTree:
    """Returns `new` in the dtypes of `old`. Raises if shapes differ, or a fraction may be lost."""
    if new is None or _shapes(new) != _shapes(old):
        found = None if new is None else f"shape {_shapes(new)}"
        raise ValueError(
            f"hindsight: {name} returned {found} for one step, but must return shape "
            f"{_shapes(old)}, as {what} has."
        )

    def cast(path: Any, a: Any, b: Array) -> Array:
        a = jnp.asarray(a)
        if jnp.issubdtype(a.dtype, jnp.floating) and not jnp.issubdtype(b.dtype, jnp.floating):
            raise TypeError(
                f"hindsight: {name} returned {a.dtype}, but must fit the {b.dtype} of "
                f"{what}{jax.tree_util.keystr(path)}. Cast the result, or store floats."
            )
        return a.astype(b.dtype)

    return jax.tree.map_with_path(cast, new, old)


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.shape, tree)


def hindsight(
    buffer: Buffer,
    state: State,
    key: Array,
    batch: Batch,
    *,
    reward_fn: Callable[..., ArrayLike],
    terminated_fn: Callable[..., ArrayLike] | None = None,
    with_step: bool = False,
    strategy: Literal["future", "final", "episode"] = "future",
    ratio: ArrayLike = 0.8,
    max_offset: ArrayLike | None = None,
    achieved_key: str = ACHIEVED_KEY,
    desired_key: str = DESIRED_KEY,
    achieved_fn: Callable[[PyTree], PyTree] | None = None,
    with_goal_fn: Callable[[PyTree, PyTree], PyTree] | None = None,
    view: View | None = None,
    local: bool = False,
) -> Batch:
    """Relabels rows with goals that their episodes achieved (HER), and recomputes the rewards.

    Each function that you pass sees one step or one observation, and must be JAX code.

    Args:
        buffer: It stores `Transition`s with their `next_obs`.
        state: The state that `batch` was sampled from.
        key: A PRNG key.
        batch: `[B]` rows of any built-in view but `Window`. In a sequence, the steps of the start's
            episode are relabelled, and those after a new termination become zeros, not `valid`.
        reward_fn: `reward_fn(achieved, goal)` for one step, with what its `next_obs` achieved.
        terminated_fn: Likewise, whether that ends the episode. A stored termination that no
            longer holds becomes a truncation. By default, the stored flags are kept.
        with_step: Both functions get a third argument: the stored `Transition`, with its old
            goal and reward.
        strategy: The new goal is what the `next_obs` of one stored step of the episode achieved.
            `"future"`: any from the row's own step on. `"final"`: the last. `"episode"`: any.
        ratio: The chance that a row is relabelled.
        max_offset: For `"future"`, as in `Buffer.future`.
        achieved_key: A dict observation's entry for what was achieved.
        desired_key: Its entry for the goal.
        achieved_fn: In place of `achieved_key`: `achieved_fn(obs)` returns what `obs` achieved.
        with_goal_fn: In place of `desired_key`: `with_goal_fn(obs, goal)` returns `obs` with
            that goal.
        view: Only for a batch from `mix` or a view of your own: the built-in view with its layout.
        local: For a sharded buffer: see `Buffer.shard`.

    Example:
        >>> at = lambda x: {"achieved_goal": x, "desired_goal": x * 0 + 9}
        >>> buffer, key = rp.Buffer(8), jax.random.key(0)
        >>> state = buffer.init(rp.Transition(at(0), 0, 0.0, False, False, at(0)))
        >>> state = buffer.add(state, rp.Transition(at(0), 0, -1.0, False, False, at(1)))
        >>> batch = buffer.sample(state, key, 2)
        >>> reward = lambda achieved, goal: (achieved == goal) - 1.0
        >>> data = rp.hindsight(buffer, state, key, batch, reward_fn=reward, ratio=1.0).data
        >>> data.obs["desired_goal"].tolist(), data.reward.tolist()
        ([1, 1], [0.0, 0.0])
    """
    data, index, setup = batch.data, batch.index, setup_of("hindsight", buffer)
    setup.check_state("hindsight", state).require_next_obs("hindsight")
    offsets = _checked_window(batch, view)
    _check_strategy(strategy, max_offset)
    check_key("hindsight", key)
    check_range("hindsight", "ratio", ratio, 0, 1)
    functions = GoalFunctions(achieved_key, desired_key, achieved_fn, with_goal_fn, with_step)

    def read(index: Index, view: View) -> Batch:
        """Reads `index` through `view`, sharded like the batch."""
        rows = buffer.read(state, index, view=view, local=local)
        return devices.reshard_on_mesh_of(rows, batch.valid, *devices.spec_of(batch.valid))

    pick, coins = _key_and_coins(key, index.shape)
    earliest = index.shift(-read(index, _HeldEarlier()).data) if strategy == "episode" else index
    source = buffer.future(
        state, pick, earliest, max_offset=max_offset, clip=strategy == "final", local=local
    )
    reached = read(source, Items())
    chosen = _chosen(setup.deliver("hindsight", coins), ratio, batch.valid, reached.valid)

    # The user's functions are not jitted, which would freeze the values that they close over.
    def changed_fields(step: Transition, reached_obs: PyTree) -> dict[str, PyTree]:
        goal = functions.achieved(reached_obs)
        fields = {x: functions.with_goal(getattr(step, x), goal) for x in ("obs", "next_obs")}
        if terminated_fn is not None:
            fields["terminated"] = functions.recompute("terminated", terminated_fn, step, goal)
        return fields | {"reward": functions.recompute("reward", reward_fn, step, goal)}

    def relabelled(old: Any, mask: Array) -> Any:
        """Returns the steps `[B]` or `[B, L]`, with the new goal at those in `mask`."""
        of_row = changed_fields if mask.ndim == 1 else jax.vmap(changed_fields, (0, None))
        steps = old.transitions() if isinstance(old, Trajectory) else old
        fields = jax.tree.map(
            lambda a, b: b if a is b else _where(mask, a, b),
            found := jax.vmap(of_row)(steps, reached.data.next_obs),
            {name: getattr(old, name) for name in found},
        )
        if terminated_fn is not None:
            fields["truncated"] = old.truncated | (old.terminated & ~fields["terminated"])
        return old.replace(**fields)

    if isinstance(data, Transition):
        return batch.replace(data=relabelled(data, chosen))
    if isinstance(data, Trajectory):
        window, start = data.with_time_major(False), -offsets.start
        mask = _in_episode_of_start(window, chosen, start)
        window = _ended_at_goal(relabelled(window, mask), window.terminated, mask, start)
        return batch.replace(data=window.with_time_major(data.time_major))
    view = NStep(len(offsets), sarsa=bool(jax.tree.leaves((data.next_action, data.next_extras))))
    window = read(index, Sequences(view.n + view.sarsa, episodes="pad")).data
    return _with_nstep_rows(view, batch, relabelled(window, window.valid), chosen)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=1)
def _key_and_coins(key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    coin, pick = jax.random.split(key)
    return pick, fraction_from_bits(jax.random.bits(coin, shape, jnp.uint32))


@jax.jit
def _chosen(coins: Array, ratio: Any, valid: Array, has_goal: Array) -> Array:
    return (coins < ratio) & valid & has_goal


@dataclasses.dataclass(frozen=True)
class _HeldEarlier(View):
    """Reads how many earlier steps of the episode are still stored."""

    def read(self, steps: Steps) -> tuple[Array, Array]:
        return held_earlier_in_episode(steps), steps.held


def _check_strategy(strategy: str, max_offset: ArrayLike | None) -> None:
    check_choice("hindsight", "strategy", strategy, ("future", "final", "episode"))
    if max_offset is not None and strategy != "future":
        raise ValueError(
            f"hindsight: max_offset limits only the strategy 'future', but strategy is "
            f"{strategy!r}. Leave one of them out."
        )


def _checked_window(batch: Batch, view: View | None) -> range:
    """Checks the batch, and returns the offsets from `batch.index` that its rows cover."""
    data = batch.data
    if not isinstance(data, Transition | Trajectory | NStepTransition) or batch.valid.ndim != 1:
        raise TypeError(
            "hindsight: batch must be [B] rows of transitions, as sample() gives under Items, "
            "NStep, Sequences or Episodes."
        )
    if data.next_obs is None:
        raise ValueError("hindsight: rewards come from next_obs, so sample with next_obs=True.")
    window = batch.window or window_of(view)
    if window is None:
        raise ValueError(
            "hindsight: this batch comes from mix() or from a view of your own, so it does not say "
            "which steps its rows cover. Relabel each batch before you mix them. Or, if all rows "
            "are of this state, pass the built-in view whose layout they have, as view=."
        )
    if isinstance(data, Trajectory) and (
        (length := data.valid.shape[0 if data.time_major else 1]) != len(window)
    ):
        raise ValueError(
            f"hindsight: the batch holds sequences of {length} steps, but its view gives "
            f"{len(window)}. Relabel it before you cut it."
        )
    return window


@jax.jit
def _where(mask: Array, a: Array, b: Array) -> Array:
    return jnp.where(expand(mask, b), a, b)


@functools.partial(jax.jit, static_argnums=2)
def _in_episode_of_start(window: Trajectory, chosen: Array, start: int) -> Array:
    """`[B, L]`: in the chosen rows, the steps of the episode that the row was sampled in."""
    episode = jnp.cumsum(window.first.astype(jnp.int32), axis=1)
    return chosen[:, None] & window.valid & (episode == episode[:, start : start + 1])


@functools.partial(jax.jit, static_argnums=3)
def _ended_at_goal(new: Trajectory, was_terminated: Array, mask: Array, start: int) -> Trajectory:
    """Zeros the relabelled steps that follow a termination."""
    # The start was sampled as a real step, so its burn-in cannot have ended the episode.
    after_burn_in = (jnp.arange(mask.shape[1]) >= start)[None]
    new = new.replace(terminated=jnp.where(after_burn_in, new.terminated, was_terminated))
    ends = (mask & new.terminated).astype(jnp.int32)
    over = mask & (jnp.cumsum(ends, axis=1) > ends)
    return jax.tree.map(lambda x: zero_unless(~over, x), new)


@functools.partial(jax.jit, static_argnums=0)
def _with_nstep_rows(view: NStep, batch: Batch, window: Trajectory, chosen: Array) -> Batch:
    """Replaces the chosen rows with the n-step transitions of their relabelled windows."""
    new = finite_where_unused(_fold_nstep(view, window, batch.data))
    valid = batch.valid & (~chosen | (new.steps > 0))
    data = jax.tree.map(lambda a, b: zero_unless(valid, _where(chosen, a, b)), new, batch.data)
    # For the rows that have become invalid.
    index = stale_unless(valid | ~batch.valid, batch.index, batch.index.position)
    return batch.replace(
        data=data, index=index, valid=valid, weight=zero_unless(valid, batch.weight)
    )


def _fold_nstep(view: NStep, window: Trajectory, old: NStepTransition) -> NStepTransition:
    """Recomputes n-step transitions from their relabelled windows."""
    folded = fold(view, window.valid, vars(window).__getitem__, old.gamma, old.steps)

    def at(time: Array, tree: PyTree) -> PyTree:
        def pick(x: Array) -> Array:
            picked = x[:, 0]
            for k in range(1, x.shape[1]):
                picked = _where(time == k, x[:, k], picked)
            return picked

        return jax.tree.map(pick, tree)

    new = old.replace(
        obs=jax.tree.map(lambda x: x[:, 0], window.obs),
        next_obs=at(folded.steps - 1, window.next_obs),
        reward=folded.reward,
        discount=folded.discount,
        steps=folded.steps,
    )
    if not view.sarsa:
        return new
    then = at(folded.steps, (window.action, window.extras))
    action, extras = jax.tree.map(lambda x: zero_unless(~folded.terminated, x), then)
    return new.replace(next_action=action, next_extras=extras)
