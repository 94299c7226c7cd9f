"""`load_dataset`: one pass checks and measures the data, and a second fills the buffer."""

import logging
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar, overload

import jax
import numpy as np

from jaxreplay.backend.memory import to_host
from jaxreplay.buffer import Buffer
from jaxreplay.core.state import State
from jaxreplay.io.datasets import formats, sources
from jaxreplay.io.datasets.choosing import check_episodes
from jaxreplay.io.datasets.columns import Options, ReadPass, StepBlock
from jaxreplay.io.datasets.filling import (
    Feeder,
    FillPlan,
    NewState,
    ReplayLike,
    extend_all_or_nothing,
)
from jaxreplay.io.datasets.tables import GROUP_ROLES, ROLES, as_list
from jaxreplay.records import Transition
from jaxreplay.validation.schema import Schema
from jaxreplay.validation.settings import check_choice, check_int, require

_GivenReplay = TypeVar("_GivenReplay", bound=ReplayLike)

_WHERE = "load_dataset"
_ANY_SIZE: dict[str, Any] = {"capacity": 2**62}


@overload
def load_dataset(
    source: Any, buffer: Buffer | None = None, **options: Any
) -> tuple[Buffer, State]: ...
@overload
def load_dataset(source: Any, buffer: _GivenReplay, **options: Any) -> _GivenReplay: ...
def load_dataset(
    source: Any,
    buffer: Buffer | ReplayLike | None = None,
    *,
    format: str | None = None,
    example: Transition | None = None,
    columns: Mapping[str, str | Sequence[str] | None] | None = None,
    extras: Sequence[str] | Mapping[str, Literal["obs", "next_obs"]] = (),
    ignore: Sequence[str] = (),
    time_limit: float | None = None,
    final_obs: Literal["stored", "missing"] | None = None,
    first_row: Literal["step", "reset"] | None = None,
    episodes: Iterable[int] | None = None,
    image_size: tuple[int, int] | None = None,
    decode: bool = True,
    progress: bool | None = None,
    **settings: Any,
) -> Any:
    """*Host.* Loads an offline dataset into a buffer of `Transition`s that is sized to fit it.

    A known format is read as its writer defines it, and its other columns are ignored. Any other
    table must account for every column, and show where episodes end and which ends are time
    limits. If it does not, the error lists what is missing. If the data lacks final observations,
    every step is kept, and the buffer stores no `next_obs`.

    Args:
        source: The path of an HDF5, `.npz`, Parquet or Zarr file, or of a folder of one kind; of a
            LeRobot dataset or a flashbax Vault; a Minari dataset, its id or its folder; a list of
            these; an `rp.LeRobot`; a dict of columns or a DataFrame; or an iterable of those, or of
            `Transition`s of `[T, ...]`.
        buffer: A buffer to fill, such as a sharded one, instead of one that is sized to fit. It may
            be an empty `Replay`, whose `folder` holds a dataset that is larger than memory.
        format: Skips detection: `"d4rl"`, `"d4rl-maze2d"`, `"d4rl-antmaze"`, `"minari"`,
            `"lerobot"`, `"diffusion-policy"`, `"drq"`, `"v-d4rl"`, `"rlds"`, `"dreamer"`,
            `"dreamerv3"`, `"ogbench"`, `"robomimic"`, `"isaac-lab"`, `"maniskill"`, `"rllib"`,
            `"stable-baselines"`, `"vault"`, or `"columns"` for none of them.
        example: One `Transition` with the dtypes and shapes to store, such as an online buffer's.
            A `next_obs` is stored only if both the example and the data have one.
        columns: Names that are not the usual ones, such as `{"obs": "sensors/pixels"}`, by role:
            `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated`, `done`, `discount`,
            `first`, `last`, `step_type`, `episode` or `step`. A list makes a dict of observations
            or actions. None says that no column has the role.
        extras: Further columns to keep in `extras`, such as `["infos/qpos"]`. For a column with a
            row per observation, `{"infos/success": "next_obs"}` or `"obs"` says which to keep.
        ignore: Columns that have no role and are not kept, or entries of a group to leave out.
        time_limit: The env's maximum steps per episode, or `math.inf`, for a file with no timeouts.
            A flag at that step is read as the time limit.
        final_obs: `"missing"` stores no `next_obs`, as for a file whose final ones are wrong.
            `"stored"` confirms that what follows a flag or an episode's last step is its next
            observation, where an error asks about that.
        first_row: Whether an episode's row 0 is a `"step"`, or only the observation of a `"reset"`.
        episodes: Load only these, in the source's order. They go by the format's own numbers, or
            else count from 0.
        image_size: The height and width to which the cameras are resized, for a LeRobot dataset
            that is given by its path.
        decode: If false, a LeRobot camera is stored as an int32 frame number, which
            `LeRobot.decode` turns into the picture.
        progress: Show a progress bar. By default, if tqdm is installed and the load is slow.
        **settings: For `Buffer`, such as `view`, `sampler` and `frame_stack`. A `capacity` can
            leave room for more steps. With `num_envs`, whole episodes are spread evenly.

    Returns:
        The buffer and its state, or the `Replay` that was given.

    Example:
        >>> episode = {"observations": np.arange(4.0), "actions": [0, 1, 0], "rewards": [0, 0, 1]}
        >>> episode["terminated"] = [False, False, True]
        >>> buffer, state = rp.load_dataset([episode], view=rp.NStep(3))
        >>> buffer.capacity, buffer.read_all(state).data.next_obs.tolist()
        (3, [[1.0, 2.0, 3.0]])
    """
    replay = None
    if isinstance(buffer, ReplayLike):
        replay, buffer = buffer, buffer.buffer
    if buffer is not None and (settings or not isinstance(buffer, Buffer)):
        raise TypeError(
            f"{_WHERE}: pass either an rp.Buffer or an rp.Replay, or settings such as view=."
        )
    if replay is not None and (stored := len(replay)):
        raise ValueError(
            f"{_WHERE}: the replay holds {stored:,} steps already. If they are this dataset, load "
            "it only `if len(replay) == 0`. Otherwise clear() it, or pass all sources in one list."
        )
    if example is not None:
        Schema.of(example).require_episodes(_WHERE)
    # Made now so that a wrong setting is found before a long read.
    draft = buffer or Buffer(**_ANY_SIZE | settings)
    holds_all = buffer is None and "capacity" not in settings and draft.compression is None
    depth = max((stack.depth for stack in jax.tree.leaves(draft.frame_stack)), default=1)
    options = Options(
        format=format,
        columns=columns or {},
        extras=extras if isinstance(extras, Mapping) else dict.fromkeys(as_list(extras)),
        ignore=as_list(ignore),
        time_limit=time_limit,
        final_obs=final_obs,
        first_row=first_row,
        episodes=check_episodes(episodes),
        image_size=image_size,
        decode=decode,
        depth=depth if holds_all else None,
    )
    _check(options)

    with sources.open_source(source, options) as blocks:
        first_pass = ReadPass(decodes=False, unmatched_ignores=set(options.ignore))
        plan = FillPlan(draft, example)
        for block in _with_progress_bar(blocks(first_pass), "Checking", None, progress):
            plan.count(block)
        if first_pass.unmatched_ignores:
            unmatched = sorted(first_pass.unmatched_ignores)
            raise ValueError(f"{_WHERE}: ignore= names {unmatched}, which no table has.")
        schema = plan.finish()
        read_as = " and ".join(sorted(first_pass.formats)) or "Transitions"
        logging.getLogger("jaxreplay").info(f"{_WHERE}: read {plan.total:,} steps as {read_as}.")
        buffer = buffer or plan.buffer(settings.get("capacity"))
        fitting = _count_steps_that_fit(buffer, plan)
        target = NewState(buffer, schema) if replay is None else replay
        with extend_all_or_nothing(target) as extend:
            feeder, done = Feeder(buffer, schema, extend), 0
            for block in _with_progress_bar(blocks(ReadPass()), "Loading", plan.total, progress):
                start, done = done, done + len(block.first)
                feeder.push(plan.stored_leaves(block), block.first, plan.envs_of(start, done))
            feeder.finish()
            _require_all_stored(buffer, target.sizes(), fitting, plan)
    if fitting < plan.total:
        text = f"kept the newest {fitting:,} of {plan.total:,} steps, to fit the capacity."
        warnings.warn(f"{_WHERE}: {text}", stacklevel=2)
    return (buffer, target.state) if isinstance(target, NewState) else target


def _check(options: Options) -> None:
    check_choice(_WHERE, "format", options.format, (None, *formats.NAMES))
    for role, name in options.columns.items():
        if role not in ROLES:
            raise ValueError(
                f"{_WHERE}: a key of columns is {role!r}, but must be one of the roles {ROLES}. "
                "A column that has no role goes in extras= or ignore=."
            )
        is_list = role in GROUP_ROLES and isinstance(name, list | tuple) and len(name) > 0
        if name is not None and not all(isinstance(x, str) for x in (name if is_list else [name])):
            raise TypeError(
                f"{_WHERE}: columns[{role!r}] is {name!r}, but must be a column's name, None, or "
                f"for one of {GROUP_ROLES} a list of names."
            )
    for name, row_of in options.extras.items():
        check_choice(_WHERE, f"extras[{name!r}]", row_of, (None, "obs", "next_obs"))
    if invalid := [x for x in (*options.extras, *options.ignore) if not isinstance(x, str)]:
        raise TypeError(f"{_WHERE}: extras= and ignore= take columns' names, not {invalid[0]!r}.")
    check_choice(_WHERE, "final_obs", options.final_obs, (None, "stored", "missing"))
    check_choice(_WHERE, "first_row", options.first_row, (None, "step", "reset"))
    if options.time_limit not in (None, math.inf):
        check_int(_WHERE, "time_limit", options.time_limit)
    check_choice(_WHERE, "decode", options.decode, (True, False))


def _count_steps_that_fit(buffer: Buffer, plan: FillPlan) -> int:
    """Returns how many steps fit. Raises if some do not, although the total capacity is enough."""
    fitting = int(np.minimum(plan.steps_per_env, buffer.steps_per_env).sum())
    if fitting < plan.total <= buffer.capacity:
        most = int(plan.steps_per_env.max())
        raise ValueError(
            f"{_WHERE}: each episode goes to a single env, so one env gets {most:,} of the "
            f"{plan.total:,} steps, but has room for {buffer.steps_per_env:,}. Pass a capacity of "
            f"{most * buffer.num_envs:,} or more, or fewer num_envs."
        )
    return fitting


def _require_all_stored(buffer: Buffer, sizes: Any, fitting: int, plan: FillPlan) -> None:
    if (stored := int(to_host(sizes).sum())) < fitting:
        length = plan.mean_episode_length(buffer.steps_per_env)
        fix = f"mean_episode_length={length}"
        if buffer.compression is not None:
            is_short = (buffer.mean_episode_length or math.inf) > length
            fix = f"{fix}, or " * is_short + "a compression of a lower ratio, or none"
        raise ValueError(
            f"{_WHERE}: the buffer has room for the observations of only {stored:,} of {fitting:,} "
            f"steps. Give it {fix}."
        )


def _with_progress_bar(
    blocks: Iterable[StepBlock], title: str, total: int | None, progress: bool | None
) -> Iterator[StepBlock]:
    try:
        tqdm = None if progress is False else require("tqdm.auto", "progress").tqdm
    except ModuleNotFoundError:
        if progress:
            raise
        tqdm = None
    if tqdm is None:
        yield from blocks
        return
    with tqdm(
        desc=title, total=total, unit="step", unit_scale=True, delay=0 if progress else 2
    ) as bar:
        for block in blocks:
            yield block
            bar.update(len(block.first))
