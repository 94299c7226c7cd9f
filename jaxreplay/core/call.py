"""`call`: makes a pure function of one device's state into a checked, jitted and sharded call."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar

import jax

from jaxreplay.backend.devices import allowing_transfers, moved_to
from jaxreplay.backend.fusing import SERIAL, cost_of_rows, in_one_cpu_kernel
from jaxreplay.backend.tracing import is_eager
from jaxreplay.core.eviction import copy_nonempty_note
from jaxreplay.core.setup import Setup
from jaxreplay.core.sharding import INDEX, Argument, OnShards, Result, Site
from jaxreplay.core.state import State
from jaxreplay.validation.arguments import check_index_pair, require_mask_if_mixed
from jaxreplay.validation.schema import Schema

T = TypeVar("T")
FromArguments = Callable[[Schema, list[Any], dict[str, Any]], T]
"""Takes the schema, the positional arguments before their shapes are checked, and the static."""


class Change(NamedTuple):
    """What a call does to the steps that can be sampled."""

    adds: int = 0
    """The most steps that it adds to one env."""
    keeps_drawable: bool = True
    """It hides no step, and drops none but those that the added ones evict."""
    may_warn: bool = True
    """False if a warning that raises would lose the steps. The caller then warns beforehand."""


KEEPS_STEPS, DROPS_STEPS = Change(), Change(keeps_drawable=False)


class StateOwner(Protocol):
    """Dispatches the eager calls that change its state, so that it never loses track of it."""

    def owns(self, state: State) -> bool: ...
    def dispatch(self, make_jit: Callable[[bool], Any], *args: Any) -> Any:
        """`make_jit(donates)` is the jitted call, of the setup, state, arrays and static."""


STATE_OWNER = ContextVar[StateOwner | None]("STATE_OWNER", default=None)
"""Set by a `Replay` while it makes a call that changes its state."""


def call(
    *,
    returns: Result | tuple[Result, ...],
    changes: Change | FromArguments[Change] | None = None,
    size: FromArguments[float] | None = None,
    **kinds: Argument,
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Declares `function(setup, state, *arguments, **static)`, which sees one shard's envs.

    Args:
        returns: How the shards' results are joined.
        changes: Given if it returns a new state, alone or first in a tuple. An eager call then
            donates the old one, unless `setup.donate` is false.
        size: About how many steps it reads or writes. A CPU runs a small call on one thread.
        **kinds: The kind of each positional argument, by its name. One whose default is None may
            be None, or be left out.

    The function's keyword-only arguments are static. If it has one named `axis_name`, on shards
    that is the mesh axis. One named `eager` is True outside any `jit`. The decorated function also
    takes `where`, the name of the public method for errors, and `local` and `local_axis`, which
    say that each shard has its own rows along that axis of the index.
    """

    def declare(function: Callable[..., T]) -> Callable[..., T]:
        spec = inspect.getfullargspec(function)
        table = {name: kinds[name] for name in spec.args[2:]}
        optional = spec.args[len(spec.args) - len(spec.defaults or ()) :]

        def traced(setup: Setup, state: State, args: list[Any], keywords: tuple[Any, ...]) -> Any:
            static = dict[str, Any](where=function.__name__, axis_name=None) | dict(keywords)
            setup.require_own(static["where"], state)
            site = Site(static["where"], state.store.layout.schema, setup.num_envs, static)
            site, given = _checked(site, table, dict(zip(table, args, strict=True)))
            own = {name: x for name, x in static.items() if name in spec.kwonlyargs}
            # `enter` has moved the arguments to the device, so nested calls can skip that.
            run = functools.partial(function, dataclasses.replace(setup, on_device=None), **own)
            if setup.mesh_axis is not None and returns is not Result.GLOBAL:
                return OnShards(setup.mesh_axis, site, table, given).run(run, state, returns)
            is_spread = setup.mesh_axis is not None or static["axis_name"] is not None
            if size is None or is_spread or setup.in_serial_program:
                return run(state, **given)
            cost = cost_of_rows(size(site.schema, args, static), site.schema.nbytes)
            return in_one_cpu_kernel(
                cost, lambda state, x: run(state, **x), state, given, changes=changes is not None
            )

        traced.__name__ = function.__name__

        @functools.cache
        def jitted_for(donating: bool, serial: bool) -> Any:
            return jax.jit(
                traced,
                static_argnums=(0, 3),
                donate_argnums=1 if donating else (),
                compiler_options=SERIAL if serial else None,
            )

        from_host = [
            (k, name, kind.from_host, name in optional)
            for k, (name, kind) in enumerate(table.items())
            if kind.from_host
        ]

        @functools.wraps(function)
        def enter(setup: Setup, state: State, *args: Any, **static: Any) -> Any:
            where, eager = static.get("where", function.__name__), is_eager()
            schema = setup.check_state(where, state)
            if eager and "eager" in spec.kwonlyargs:
                static["eager"] = True
            given = [*args, *[None] * (len(table) - len(args))]
            for k, name, convert, may_be_none in from_host:
                if given[k] is not None:
                    given[k] = convert(where, name, given[k])
                elif not may_be_none:
                    raise TypeError(f"{where}: {name} is None, but this call needs one.")
            if setup.mesh_axis is not None:
                given = setup.mesh_axis.move_onto_mesh(given)
            if not eager:  # Under the caller's transformation, only their own donation counts.
                with allowing_transfers():
                    return jitted_for(False, False)(setup, state, given, tuple(static.items()))

            donating = changes is not None and setup.donate
            serial = size is not None and setup.is_best_serial(size(schema, given, static), schema)
            jitted = jitted_for(donating, serial)
            if changes is not None and (owner := STATE_OWNER.get()) and owner.owns(state):
                jitted = functools.partial(
                    owner.dispatch, lambda donate: jitted_for(donate and donating, serial)
                )
            change = changes(schema, given, static) if callable(changes) else changes
            setup = setup.for_serial_program if serial else setup
            return _run_eagerly(jitted, setup, state, given, tuple(static.items()), change)

        return enter

    return declare


def new_state(result: Any) -> State:
    """Returns the state in the result of a call that `changes` it."""
    return result[0] if isinstance(result, tuple) else result  # type: ignore[no-any-return]


def _run_eagerly(
    jitted: Any, setup: Setup, state: State, given: list[Any], static: Any, change: Change | None
) -> Any:
    """Runs the call on the state's device, and keeps track of the steps that it may evict."""
    added = change.adds if change and state.store.layout.may_evict_early_by_default else 0
    if added and change and change.may_warn:
        setup.eviction_watch.warn_if_evicted(stacklevel=6)
    with allowing_transfers():
        if (on_device := setup.on_device) is None:
            result = jitted(setup, state, given, static)
        else:
            with setup.outside_any_mesh():
                given = moved_to(on_device.device, given)
                result = on_device.run(jitted, setup, state, given, static, changes=bool(change))
    if change and change.keeps_drawable:
        copy_nonempty_note(state, new_state(result), change.adds)
    if added:
        with setup.outside_any_mesh():
            setup.eviction_watch.note_added(new_state(result), added)
    return result


def _checked(
    site: Site, kinds: dict[str, Argument], given: dict[str, Any]
) -> tuple[Site, dict[str, Any]]:
    """Checks the arguments' shapes. An index comes before those that have a value for each row."""
    if "index" in given and "mask" in given:
        require_mask_if_mixed(site.where, given["index"], given["mask"])
    for name, kind in kinds.items():
        if kind.check and given[name] is not None:
            given[name] = kind.check(site, name, given[name])
        if kind is INDEX and given[name] is not None:
            if name != "index":
                given["index"], given[name] = check_index_pair(
                    site.where, given["index"], given[name]
                )
            site = site._replace(rows=given[name].shape)
    return site, given
