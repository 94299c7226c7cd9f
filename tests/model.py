"""A replay buffer as lists of dicts, written from the documented rules. It imports no jaxreplay."""

import itertools
import math

import numpy as np


def same(a, b):
    return all(a[k].tobytes() == b[k].tobytes() for k in a)


def overlap(before, after):
    return all(np.array_equal(a, b) for a, b in zip(before[1:], after[:-1], strict=True))


def blank(value):
    return {k: blank(v) for k, v in value.items()} if isinstance(value, dict) else value * 0


def tiles_between(before, frame):
    """A frame counts for the 4 x 12 tiles in which it differs from the one before, or for one."""
    rows, columns = np.nonzero(before != frame)
    return max(len(set(zip(rows // 4, columns // 12, strict=True))), 1)


class Model:
    """`frames_of(obs)` gives the list of an observation's frames; `reserve` is in frames.

    With compression, the frames after a held step's first may count for `tiles` in all. A step's
    `next_obs` may be None.
    """

    def __init__(self, capacity, num_envs, frames_of, depth, reserve, start=0, tiles=None):
        self.tiles, self.frames = tiles, [[] for _ in range(num_envs)]
        self.capacity, self.frames_of, self.depth = capacity, frames_of, depth
        self.room = depth + capacity + reserve
        self.held = [[] for _ in range(num_envs)]
        self.last = [None] * num_envs
        self.count = [start] * num_envs
        self.open = [False] * num_envs
        self.largest, self.episodes = 1.0, 0

    def add(self, env, step, first=False, priority=None, drawable=True):
        last = self.last[env]
        shares = step["next_obs"] is None or (last and same(last["next_obs"], step["obs"]))
        continues = self.open[env] and shares and not first
        self.episodes += not continues
        frames, obs = self.frames[env], self.frames_of(step["obs"])
        if step["next_obs"] is None:
            frames += obs[-1:] if last and overlap(self.frames_of(last["obs"]), obs) else obs
            first_frame = len(frames) - self.depth
        else:
            frames += [] if shares else obs
            first_frame, after = len(frames) - self.depth, self.frames_of(step["next_obs"])
            frames += after[-1:] if overlap(obs, after) else after
        step = step | {
            "first_frame": first_frame,
            "position": self.count[env] % 2**31,
            "first": not continues,
            "episode": last["episode"] if continues else self.episodes,
            "t": last["t"] + 1 if continues else 0,
            "priority": self.largest if priority is None else abs(priority),
            "cut": False,
            "hidden": not drawable,
        }
        self.largest = max(self.largest, step["priority"])
        if self.open[env] and not continues:
            last["cut"] = True
        self.open[env] = not (step["terminated"] or step["truncated"])
        self.last[env], self.count[env] = step, self.count[env] + 1
        held = self.held[env]
        held.append(step)
        while len(held) > self.capacity or len(frames) - held[0]["first_frame"] > self.room:
            held.pop(0)
        while self.tiles and self._tiles(frames[held[0]["first_frame"] :]) > self.tiles:
            held.pop(0)

    def _tiles(self, frames):
        return sum(tiles_between(*pair) for pair in itertools.pairwise(frames))

    def clear(self):
        self.held = [[] for _ in self.held]
        self.open = [False] * len(self.held)

    def get(self, env, position):
        steps = self.held[env] if 0 <= env < len(self.held) else []
        return next((s for s in steps if s["position"] == position % 2**31), None)

    def update(self, rows):
        best = {}
        for env, position, priority in rows:
            if self.get(env, position) is not None and math.isfinite(priority):
                best[env, position] = max(best.get((env, position), 0), abs(priority))
        for (env, position), priority in best.items():
            self.get(env, position)["priority"] = priority
            self.largest = max(self.largest, priority)

    def run(self, env, position, length, within):
        """The stored steps from `position` on, up to `length` of them."""
        steps = []
        while len(steps) < length and (step := self.get(env, position + len(steps))):
            if within and steps and step["episode"] != steps[0]["episode"]:
                break
            steps.append(step)
        return steps

    def next_obs(self, env, step):
        """What a target bootstraps from after a step, or None if there is nothing."""
        if step["next_obs"] is not None:
            return step["next_obs"]
        if step["terminated"]:
            return blank(step["obs"])
        return next((x["obs"] for x in self.run(env, step["position"], 2, True)[1:]), None)

    def drawable(self, view, skip_oldest=0, newest=math.inf):
        return [
            (env, step["position"])
            for env, steps in enumerate(self.held)
            for step in steps[max(skip_oldest, len(steps) - newest) :]
            if not step["hidden"] and self._can_start(view, env, step)
        ]

    def bounds(self, env, position):
        """The positions of the oldest and newest held steps of a step's episode."""
        if (step := self.get(env, position)) is None:
            return position, position
        same_episode = [x["position"] for x in self.held[env] if x["episode"] == step["episode"]]
        return same_episode[0], same_episode[-1]

    def _can_start(self, view, env, step):
        kind = type(view).__name__
        if kind in ("Items", "NStep"):
            length = 1 if kind == "Items" or view.partial else view.n
            run = self.run(env, step["position"], length, True)
            return len(run) == length and self.next_obs(env, run[-1]) is not None
        if kind == "Window":
            return len(self.run(env, step["position"], view.min_ahead, True)) == view.min_ahead
        if kind == "Episodes":
            end = self.run(env, step["position"], self.capacity, True)[-1]
            return step["first"] and (end["terminated"] or end["truncated"] or end["cut"])
        if kind == "Sequences":
            cross = view.episodes == "cross"
            run = self.run(env, step["position"], view.length, not cross)
            on_stride = step["position" if cross else "t"] % view.stride == 0
            return on_stride and (view.episodes == "pad" or len(run) == view.length)
        return True

    def read(self, view, env, position):
        """The expected data as a dict, or None for a row that is not valid."""
        kind, step = type(view).__name__, self.get(env, position)
        if step is None:
            return None
        if kind in ("Items", "Window") and not self._can_start(view, env, step):
            return None
        if kind == "Items":
            return {name: step[name] for name in FIELDS} | {"next_obs": self.next_obs(env, step)}
        if kind == "Window":
            episode = [x for x in self.held[env] if x["episode"] == step["episode"]]
            now = [x["position"] for x in episode].index(step["position"])
            return sliced(episode, now, view.offsets, view.pad)
        if kind == "NStep":
            return self._nstep(view, env, position)
        if kind == "Episodes":
            rows = self._sequence(env, position, view.max_length, "pad", 0)
            if rows[-1] and not rows[-1]["terminated"]:
                rows[-1]["truncated"] = True
            return rows
        return self._sequence(env, position, view.length, view.episodes, view.burn_in)

    def _nstep(self, view, env, position):
        run = self.run(env, position, view.n + 1, True)
        window = [step for step in run[: view.n] if self.next_obs(env, step) is not None]
        if not view.partial and len(window) < view.n:
            return None
        if view.sarsa and len(run) == len(window) and not window[-1]["terminated"]:
            window.pop()
        if not window:
            return None
        reward, weight = 0.0, 1.0
        for step in window:
            reward += weight * float(step["reward"])
            weight *= view.gamma * float(step["env_discount"])
        over = window[-1]["terminated"]
        data = {name: window[0][name] for name in ("obs", "action", "extras")}
        data |= {"next_obs": self.next_obs(env, window[-1]), "steps": len(window)}
        data |= {"gamma": view.gamma, "reward": reward, "discount": 0.0 if over else weight}
        if view.sarsa:
            for name in ("action", "extras"):
                data[f"next_{name}"] = blank(run[0][name]) if over else run[len(window)][name]
        return data

    def _sequence(self, env, position, length, mode, burn_in):
        start = self.get(env, position)
        if mode != "pad" and len(self.run(env, position, length, mode == "within")) < length:
            return None
        rows = []
        for k in range(-burn_in, length):
            step = self.get(env, position + k)
            if step is None or (mode != "cross" and step["episode"] != start["episode"]):
                rows.append(None)
                continue
            row = {name: step[name] for name in (*FIELDS, "first") if step[name] is not None}
            row["valid"] = True
            rows.append(row | {"truncated": step["truncated"] or step["cut"]})
        return rows


def sliced(episode, now, offsets, pad):
    """A `Window`'s `data` and `is_pad`, by padding the whole episode and slicing it."""
    if isinstance(offsets, dict) or isinstance(episode[0], dict):
        each = offsets if isinstance(offsets, dict) else dict.fromkeys(episode[0], offsets)
        parts = {k: sliced([x[k] for x in episode], now, each[k], pad) for k in each}
        return {name: {k: x[name] for k, x in parts.items()} for name in ("data", "is_pad")}
    values, margin = np.stack(episode), np.abs(offsets).max()
    widths = [(margin, margin)] + [(0, 0)] * (values.ndim - 1)
    padded = np.pad(values, widths, "edge" if pad == "edge" else "constant")
    is_pad = np.pad(np.zeros(len(values), bool), margin, constant_values=True)
    rows = margin + now + np.array(offsets)
    return {"data": padded[rows], "is_pad": is_pad[rows]}


FIELDS = (
    "obs",
    "action",
    "reward",
    "terminated",
    "truncated",
    "next_obs",
    "extras",
    "env_discount",
)
