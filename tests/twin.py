"""Drives a real buffer and the list model with the same random calls, and compares them."""

import math
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxreplay as rp
from tests.helpers import starting_at
from tests.model import FIELDS, Model, blank

VIEWS = [
    rp.Items(),
    rp.NStep(3, 0.5),
    rp.NStep(2, 0.9, sarsa=True),
    rp.NStep(3, 0.5, partial=False),
    rp.Sequences(3, burn_in=1),
    rp.Sequences(2, stride=3, time_major=True),
    rp.Sequences(3, episodes="within", stride=2, burn_in=2),
    rp.Sequences(4, episodes="pad", stride=2, burn_in=1),
    rp.Episodes(4),
]
WINDOWS = [
    rp.Window({"obs": [-2, 0], "action": range(5), "reward": 0, "extras": {"large": [3, -1]}}),
    rp.Window({"obs": {"pixels": 2}, "extras": range(-1, 2), "truncated": -1}, pad="zeros"),
    rp.Window({"obs": {"pixels": [0, 1], "state": -4}, "action": [9, 9, 0]}, min_ahead=3),
]
CALLS = st.lists(
    st.sampled_from(
        ["add", "add_unmasked"] * 3
        + ["extend", "extend", "extend_unmasked", "update", "update", "write", "clear"]
    ),
    min_size=6,
    max_size=14,
)
EVERY_CALL = ["extend", "add", "update", "write", "extend_unmasked", "add_unmasked", "extend"]
SEEDS = st.integers(0, 2**32 - 1)
ROWS = 8
TILES = {"pixels": rp.ChangedTiles(3), "state": None}


class Stream:
    """One env. It ends episodes in every way, and sometimes gives stacks that do not overlap."""

    def __init__(self, rng, depth, screen=False, next_obs=True):
        """With `screen`, a frame is six tiles, of which any number change at a step."""
        self.rng, self.depth, self.screen, self.next_obs = rng, depth, screen, next_obs
        self.ends, self.jumps = rng.choice([0.0, 0.15, 0.4, 1.0]), rng.choice([0, 0, 0.1, 0.8])
        self.changes = rng.choice([0, 0.002, 0.01, 0.05]) if screen else 1
        self.obs = self.fresh()

    def fresh(self):
        shape = (7, 34) if self.screen else (2,)
        pixels = self.rng.integers(1, 256, (*shape, self.depth), np.uint8)
        return {"pixels": pixels, "state": self.rng.normal(size=2).astype(np.float32)}

    def step(self):
        rng, obs, after = self.rng, self.obs, self.fresh()
        if self.screen and rng.random() >= 0.05:
            stays = rng.random(obs["pixels"].shape) >= self.changes
            after["pixels"] = np.where(stays, obs["pixels"][..., -1:], after["pixels"])
        if rng.random() >= self.jumps:
            after["pixels"][..., :-1] = obs["pixels"][..., 1:]
        ending = rng.integers(5) if rng.random() < self.ends else None
        # 0-2: flags. 3: a reset with no flag. 4: a flag with no reset, as at a lost life.
        self.obs = after if ending in (None, 4) else self.fresh()
        return {
            "obs": obs,
            "next_obs": after if self.next_obs else None,
            "action": np.int32(rng.integers(1, 2**31)),
            "reward": np.float32(rng.normal()),
            "terminated": np.bool_(ending in (0, 2, 4)),
            "truncated": np.bool_(ending in (1, 2)),
            "env_discount": np.float32(rng.choice([1, 1, 0.5, 0])),
            "extras": {
                "small": rng.integers(0, 256, 2, np.uint8),
                "large": rng.normal(size=5).astype(np.float16),
                "mask": rng.random(37) < 0.5,
            },
        }


def stacked(rows):
    return jax.tree.map(lambda *x: np.stack(x), *rows)


def reserve_of(buffer, depth, next_obs=True):
    """A small buffer's: enough for any data, or for episodes of the declared length and 16 more."""
    steps, length = buffer.steps_per_env, buffer.mean_episode_length
    enough = ((1 + next_obs) * depth - 1) * steps
    return enough if length is None else min(enough, depth * (math.ceil(steps / length) + 16))


class Twin:
    def __init__(self, buffer, seed, long=None, hides=False, next_obs=True, **ways):
        """Other `ways` of drawing: `batches`, `sampler`, `skip_oldest` and `newest`."""
        self.ways, self.hides, self.next_obs = ways, hides, next_obs
        self.buffer, self.rng = buffer, np.random.default_rng(seed)
        self.depth = 1 if buffer.frame_stack is None else 3
        self.envs, capacity = buffer.num_envs, buffer.steps_per_env
        self.long = long or capacity + 3
        self.streams = [self.stream() for _ in range(self.envs)]
        start = int(self.rng.choice([0, 2**31 - 7]))
        self.example = rp.Transition(**self.stream().step())
        self.state = starting_at(buffer.init(self.example), start)
        self.model = Model(
            capacity,
            self.envs,
            lambda obs: list(np.moveaxis(obs["pixels"], -1, 0)),
            self.depth,
            reserve_of(buffer, self.depth, next_obs),
            start,
            *(plan.room for plan in self.state.store.layout.tile_plans.values()),
        )

    def stream(self):
        return Stream(self.rng, self.depth, self.buffer.compression is not None, self.next_obs)

    def play(self, calls):
        for call in calls:
            getattr(self, call)()
            self.compare()
        assert self.buffer.stats(self.state)["faults"] == 0

    def block(self, length, ids, given, masked=True):
        """Steps for `ids`, told to the model one at a time. Masked rows hold other envs' steps.

        An id that is repeated is masked.
        """
        shape = (length, len(ids))
        mask = self.rng.random(shape) < self.rng.choice([0.3, 0.8, 1.0, 1.0], len(ids))
        mask &= [env not in ids[:column] for column, env in enumerate(ids)]
        first = self.rng.random(shape) < 0.05
        if not masked:
            mask, first = np.ones(shape, bool), np.zeros(shape, bool)
        priority = self.rng.normal(0, 3, shape).astype(np.float32) if given else None
        drawable = self.rng.random(shape) < 0.6 if self.hides and masked else None
        noise = self.stream()
        rows = [[noise.step() for _ in ids] for _ in range(length)]
        for t, column in zip(*np.nonzero(mask), strict=True):
            rows[t][column] = self.streams[ids[column]].step()
            own = float(priority[t, column]) if given else None
            shown = drawable is None or drawable[t, column]
            self.model.add(ids[column], rows[t][column], first[t, column], own, shown)
        records = rp.Transition(**stacked([stacked(row) for row in rows]))
        return records, {"mask": mask, "first": first, "priority": priority, "drawable": drawable}

    def add(self):
        for _ in range(self.rng.integers(1, 8)):
            record, options = jax.tree.map(lambda x: x[0], self.block(1, range(self.envs), False))
            self.state = self.buffer.add(self.state, record, **options)

    def extend(self):
        ids = self.rng.permutation(self.envs)
        ids[-1] = ids[0]
        records, options = self.block(self.long, ids, True)
        self.state = self.buffer.extend(self.state, records, env_ids=ids, **options)

    def add_unmasked(self):
        """With no mask, ids or `first`, as most loops and the benchmarks call it."""
        for _ in range(self.rng.integers(1, 8)):
            records, _ = self.block(1, range(self.envs), False, masked=False)
            self.state = self.buffer.add(self.state, jax.tree.map(lambda x: x[0], records))

    def extend_unmasked(self):
        records, _ = self.block(self.long // 2, range(self.envs), False, masked=False)
        self.state = self.buffer.extend(self.state, records)

    def some_steps(self):
        """Held, stale, future and duplicate steps, and a mask."""
        env = self.rng.integers(self.envs, size=ROWS)
        back = self.rng.integers(-1, self.model.capacity + 3, ROWS)
        position = (np.array(self.model.count)[env] - back) % 2**31
        env[1], position[1] = env[0], position[0]
        return rp.Index(env, position), self.rng.random(ROWS) < 0.9

    def update(self):
        index, mask = self.some_steps()
        priority = self.rng.normal(0, 3, ROWS).astype(np.float32)
        self.state = self.buffer.update_priorities(self.state, index, priority, mask=mask)
        self.model.update(zip(index.env[mask], index.position[mask], priority[mask], strict=True))

    def write(self):
        index, mask = self.some_steps()
        noise = self.stream()
        rows = [{k: noise.step()[k] for k in ("action", "reward", "extras")} for _ in range(ROWS)]
        self.state = self.buffer.write(self.state, index, stacked(rows), mask=mask)
        for row in np.flatnonzero(mask):
            if step := self.model.get(index.env[row], index.position[row]):
                step.update(rows[row])

    def write_window(self):
        """Writes new actions and extras through a batch of the buffer's `Window`."""
        (index, mask), view = self.some_steps(), self.buffer.view
        batch = self.buffer.read(self.state, index)
        old = {k: x for k, x in jax.device_get(batch.data).items() if k in ("action", "extras")}
        new = jax.tree.map(lambda x: self.rng.integers(2, size=x.shape).astype(x.dtype), old)
        self.state = self.buffer.write(self.state, batch, new, mask=mask)
        for path, values in jax.tree.leaves_with_path(new):
            *parents, key = keys = [x.key for x in path]
            offsets = view.offsets
            while isinstance(offsets, dict):
                offsets = offsets[keys.pop(0)]
            for row in np.flatnonzero(mask & np.array(batch.valid)):
                start = self.model.get(index.env[row], index.position[row])
                for offset, value in zip(offsets, values[row], strict=True):
                    step = self.model.get(index.env[row], start["position"] + offset)
                    if step and step["episode"] == start["episode"]:
                        (step[parents[0]] if parents else step)[key] = value

    def hide(self):
        for _ in range(self.rng.integers(1, 10)):
            (index, mask), drawable = self.some_steps(), self.rng.random(ROWS) < 0.4
            self.state = self.buffer.set_drawable(self.state, index, drawable, mask=mask)
            for row in np.flatnonzero(mask):
                if step := self.model.get(index.env[row], index.position[row]):
                    step["hidden"] = not drawable[row]

    def clear(self):
        self.state = self.buffer.clear(self.state)
        self.model.clear()

    def compare(self):
        buffer, model = self.buffer, self.model
        assert np.array(buffer.sizes(self.state)).tolist() == [len(x) for x in model.held]
        back = np.arange(-1, model.capacity + 3)
        position = ((np.array(model.count)[:, None] - back) % 2**31).ravel()
        index = rp.Index(np.repeat(np.arange(self.envs), len(back)), position)
        self.compare_rows(buffer.read(self.state, index), np.arange(len(position)), index)

        if isinstance(buffer.sampler, rp.Prioritized):
            steps = [model.get(*step) for step in zip(index.env, position, strict=True)]
            expected = [step["priority"] if step else 0 for step in steps]
            np.testing.assert_allclose(buffer.priorities(self.state, index), expected, 1e-4, 1e-5)

        drawable = model.drawable(buffer.view, buffer.skip_oldest)
        assert bool(buffer.can_sample(self.state)) == bool(drawable)
        if self.hides:
            assert buffer.num_drawable(self.state) == len(drawable)
            bounds = [x.position.tolist() for x in buffer.episode_bounds(self.state, index)]
            expected = map(model.bounds, index.env, position)
            assert list(zip(*bounds, strict=True)) == list(expected)
        if self.ways:
            assert buffer.describe(self.state).drawable == len(drawable)
            self.sample(**self.ways)
        self.sample()

    def sample(self, batches=None, sampler=None, skip_oldest=0, newest=False):
        buffer, key = self.buffer, jax.random.key(self.rng.integers(2**31))
        limits = {"newest": int(self.rng.integers(self.model.capacity + 3))} if newest else {}
        drawable = self.model.drawable(buffer.view, max(skip_oldest, buffer.skip_oldest), **limits)
        size = (batches, 2048) if batches else 2048
        options = {"sampler": sampler, "skip_oldest": skip_oldest, **limits}
        if not drawable:
            with pytest.raises(ValueError, match="nothing to sample"):
                buffer.sample(self.state, key, size, **options)
            return
        drawn = jax.device_get(buffer.sample(self.state, key, size, **options))
        for k in range(batches or 1):
            batch = jax.tree.map(lambda x, k=k: x[k], drawn) if batches else drawn
            self.compare_draws(batch, drawable, sampler or buffer.sampler)

    def compare_draws(self, batch, drawable, sampler):
        mass = np.ones(len(drawable))
        prioritized = isinstance(sampler, rp.Prioritized)
        if prioritized:
            priority = np.array([self.model.get(*step)["priority"] for step in drawable], float)
            mass = (priority + sampler.epsilon) ** sampler.alpha
        if isinstance(sampler, rp.Recency):
            newest = dict(drawable)
            ages = np.array([(newest[env] - position) % 2**31 for env, position in drawable])
            mass = 0.5 ** (ages / sampler.half_life)
        overall = dict(zip(drawable, mass / mass.sum(), strict=True))
        shards = getattr(self.buffer.placement, "size", 1)
        shard_of = lambda step: step[0] * shards // self.envs  # noqa: E731
        share = [sum(p for s, p in overall.items() if shard_of(s) == k) for k in range(shards)]
        drawn = np.repeat(np.array(share) > 0, 2048 // shards)
        np.testing.assert_array_equal(batch.probability > 0, drawn)
        assert not batch.valid[~drawn].any() and not batch.weight[~drawn].any()

        steps = list(zip(batch.index.env.tolist(), batch.index.position.tolist(), strict=True))
        rows = {steps[row]: row for row in np.flatnonzero(batch.valid)}
        chance = {s: p / (share[shard_of(s)] * shards) for s, p in overall.items()}
        unreadable = {s for s in drawable if self.model.read(self.buffer.view, *s) is None}
        assert {s for s in drawable if chance[s] > 0.01} - unreadable <= set(rows) <= set(drawable)
        # A row that is not valid does not name its step, but has that step's probability.
        void = np.flatnonzero(drawn & ~batch.valid)
        theirs = np.array([chance[s] for s in unreadable])
        assert np.isclose(batch.probability[void, None], theirs, 1e-4, 0).any(1).all()
        assert void.size or theirs.sum() <= 0.01
        assert not batch.weight[void].any()
        picked = np.array(list(rows.values()), int)
        self.compare_rows(batch, [*picked, *void[:8]])
        true, wanted = (np.array([p[s] for s in rows]) for p in (chance, overall))
        np.testing.assert_allclose(batch.probability[picked], true, rtol=1e-4)

        weight = np.ones(len(rows))
        if prioritized and rows:
            weight = (len(drawable) * wanted) ** -sampler.beta
            possible = (len(drawable) * min(overall.values())) ** -sampler.beta
            weight /= {"batch": weight.max(), "buffer": possible, None: 1}[sampler.normalize]
        np.testing.assert_allclose(batch.weight[picked], weight * wanted / true, rtol=1e-4)

    def compare_rows(self, batch, rows, index=None):
        """`index` is what was read, of which `batch.index` keeps only the valid rows."""
        batch, view = jax.device_get(batch), self.buffer.view
        index = batch.index if index is None else index
        data = batch.data
        if isinstance(data, rp.Trajectory):
            assert data.time_major == view.time_major
            data = data.with_time_major(False)
        if is_window := isinstance(view, rp.Window):
            fields = {"data": data, "is_pad": batch.is_pad}
        else:
            fields = {k: v for k, v in vars(data).items() if v is not None and k != "time_major"}
            assert batch.is_pad is None
        for row in rows:
            asked, given = ((int(x.env[row]), int(x.position[row])) for x in (index, batch.index))
            expected = self.model.read(view, *asked)
            assert batch.valid[row] == (expected is not None)
            assert given == asked if batch.valid[row] else self.model.get(*given) is None
            got = jax.tree.map(lambda x, row=row: x[row], fields)
            if is_window and expected is None:
                assert all(x.all() for x in jax.tree.leaves(got["is_pad"]))
                assert_step(got["data"], None)
            elif is_window:
                jax.tree.map(partial(np.testing.assert_array_equal, strict=True), got, expected)
            elif expected is None and view == rp.Items() and (step := self.model.get(*asked)):
                assert_step(got, {k: step[k] for k in FIELDS} | {"next_obs": blank(step["obs"])})
            elif isinstance(expected, list):
                for t, step in enumerate(expected):
                    assert_step(jax.tree.map(lambda x, t=t: x[t], got), step)
            else:
                assert_step(got, expected)


def assert_step(got, expected):
    """Bit for bit, but for sums; all zeros if `expected` is None."""
    if expected is None:
        assert not any(x.any() for x in jax.tree.leaves(got))
        return
    assert set(got) == set(expected) and (set(FIELDS) <= {*got, "next_obs"} or "steps" in got)
    for name, value in expected.items():
        if isinstance(value, float):
            assert abs(got[name] - value) <= 1e-5 * (1 + abs(value)), name
        else:
            pairs = zip(jax.tree.leaves(got[name]), jax.tree.leaves(value), strict=True)
            assert all((a == b).all() for a, b in pairs), (name, got[name], value)
