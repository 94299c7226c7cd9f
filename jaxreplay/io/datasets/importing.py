"""`load_dataset`: one pass checks and measures the data, and a second fills the buffer."""

import dataclasses
import logging
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax

from jaxreplay.backend.memory import to_host
from jaxreplay.buffer import Buffer
from jaxreplay.core.state import State
from jaxreplay.io.datasets import formats, sources
from jaxreplay.io.datasets.blocks import Block
from jaxreplay.io.datasets.feeding import Feeder
from jaxreplay.io.datasets.findings import Findings
from jaxreplay.io.datasets.options import Options
from jaxreplay.io.datasets.planning import Plan
from jaxreplay.io.datasets.roles import ROLES
from jaxreplay.records import Transition
from jaxreplay.validation.optional import require
from jaxreplay.validation.schema import Schema
from jaxreplay.validation.settings import check_choice, check_int

_WHERE = "load_dataset"
_ANY_SIZE: dict[str, Any] = {"capacity": 2**62}


def load_dataset(
    source: Any,
    buffer: Buffer | None = None,
    *,
    format: str | None = None,
    example: Transition | None = None,
    columns: Mapping[str, str | None] | None = None,
    extras: Sequence[str] | Mapping[str, Literal["obs", "next_obs"]] = (),
    time_limit: float | None = None,
    final_obs: Literal["stored", "missing"] | None = None,
    first_row: Literal["step", "reset"] | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> tuple[Buffer, State]:
    """*Host.* A buffer of `Transition`s, sized to fit an offline dataset and filled with it.

    The format is recognised by the file's columns, and logged to the `"jaxreplay"` logger at the
    level `INFO`. If a file is ambiguous, the error names the argument that settles it. A step that
    a time limit ended, and whose final observation the file lacks, is dropped with a warning.

    Args:
        source: The path of an HDF5 or `.npz` file, or of a folder of them; a dict of columns; a
            Minari dataset, its id or its folder; a flashbax Vault's folder; or an iterable of
            episodes, each a dict of columns or a `Transition` of `[T, ...]`.
        buffer: Fill this, such as a sharded one, and not one that is sized to fit.
        format: Names the format outright: `"d4rl"`, `"d4rl-antmaze"`, `"minari"`, `"drq"`,
            `"v-d4rl"`, `"rlds"`, `"dreamer"`, `"dreamerv3"`, `"ogbench"`, `"robomimic"`,
            `"maniskill"`, `"stable-baselines"`, `"vault"`, or `"columns"` for none of them.
        example: One `Transition` with the dtypes and shapes to store, such as an online buffer's.
        columns: Names that are not the usual ones, such as `{"obs": "sensors/pixels"}`, by role:
            `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated`, `done`, `discount`,
            `first`, `last`, `step_type`, `episode` or `step`. None, for a role or for the name of
            a column, ignores it.
        extras: Further columns to keep in `extras`, such as `["infos/qpos"]`. For a column with a
            row per observation, `{"infos/success": "next_obs"}` or `"obs"` says which to keep.
        time_limit: The env's most steps per episode, or `math.inf`, for a file with no timeouts.
        final_obs: Whether the file has the observation that follows an episode's last step:
            `"stored"`, in the next observations or else in the next row, or `"missing"`.
        first_row: Whether an episode's row 0 is a `"step"`, or only the observation of a `"reset"`.
        progress: Show a progress bar. By default, if tqdm is installed and the load is slow.
        **settings: For `Buffer`, such as `view`, `sampler` and `frame_stack`. A `capacity` can
            leave room for more steps. With `num_envs`, the episodes are dealt out evenly.

    Returns:
        The buffer and its state.

    Example:
        >>> episode = {"observations": np.arange(4.0), "actions": [0, 1, 0], "rewards": [0, 0, 1]}
        >>> buffer, state = rp.load_dataset([episode], view=rp.NStep(3))
        >>> buffer.capacity, buffer.read_all(state).data.next_obs.tolist()
        (3, [[1.0, 2.0, 3.0]])
    """
    if buffer is not None and (settings or not isinstance(buffer, Buffer)):
        raise TypeError(f"{_WHERE}: pass either an rp.Buffer, or settings such as view=.")
    if example is not None:
        Schema.of(example).require_episodes(_WHERE)
    # Made now so that a wrong setting is found before a long read.
    draft = buffer or Buffer(**_ANY_SIZE | settings)
    sized = buffer is not None or "capacity" in settings
    depth = max((stack.depth for stack in jax.tree.leaves(draft.frame_stack)), default=1)
    names = [extras] if isinstance(extras, str) else extras
    kept = names if isinstance(names, Mapping) else dict.fromkeys(names)
    options = Options(
        format, columns or {}, kept, time_limit, final_obs, first_row, None if sized else depth
    )
    _check(options)

    with sources.opened(source, options) as blocks:
        findings, plan = Findings(unmet=options.columns.keys() - ROLES), Plan(draft, example)
        for block in _with_progress_bar(blocks(findings), "Checking", None, progress):
            plan.count(block)
        findings.raise_doubts()
        schema = plan.finish(findings)
        read_as = " and ".join(sorted(findings.formats)) or "Transitions"
        logging.getLogger("jaxreplay").info(f"{_WHERE}: read {plan.total:,} steps as {read_as}.")
        buffer = buffer or Buffer(**plan.sizes() | settings)
        feeder, done = Feeder(dataclasses.replace(buffer, donate=True), schema), 0
        for block in _with_progress_bar(blocks(Findings()), "Loading", plan.total, progress):
            start, done = done, done + len(block.first)
            feeder.push(plan.conformed(block), block.first, plan.envs_of(start, done))
        state = feeder.finish()
    if (held := int(to_host(buffer.sizes(state)).sum())) < plan.total:
        findings.note(
            f"dropped the oldest {plan.total - held:,} of {plan.total:,} steps, which the buffer "
            "has no room for. Without a capacity and a mean_episode_length, it is sized to fit."
        )
    for message in findings.warnings(plan.total):
        warnings.warn(f"{_WHERE}: {message}", stacklevel=2)
    return buffer, state


def _check(options: Options) -> None:
    check_choice(_WHERE, "format", options.format, (None, *formats.NAMES))
    for role, name in options.columns.items():
        if name is not None:
            check_choice(_WHERE, "a key of columns", role, ROLES)
    for name, beside in options.extras.items():
        check_choice(_WHERE, f"extras[{name!r}]", beside, (None, "obs", "next_obs"))
    check_choice(_WHERE, "final_obs", options.final_obs, (None, "stored", "missing"))
    check_choice(_WHERE, "first_row", options.first_row, (None, "step", "reset"))
    if options.time_limit not in (None, math.inf):
        check_int(_WHERE, "time_limit", options.time_limit)


def _with_progress_bar(
    blocks: Iterable[Block], title: str, total: int | None, progress: bool | None
) -> Iterator[Block]:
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
