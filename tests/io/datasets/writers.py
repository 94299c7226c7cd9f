"""Random episodes, and the files that each format's writer would make of them.

Minari, flashbax and Zarr write the files. The others need a simulator or TensorFlow, so their rows
are laid out here. Each function gives the tables, how to save them, and the steps that they hold.
"""

import contextlib
import io
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import flashbax
import gymnasium as gym
import h5py
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from flashbax.vault import Vault

import jaxreplay as rp
from jaxreplay.io import streams
from tests.packages import optional

minari = optional("minari")
zarr = optional("zarr")

LIMIT = 5


class Episode(NamedTuple):
    seen: np.ndarray
    """`[T + 1, 2]`. No observation comes twice in a dataset."""
    action: np.ndarray
    reward: np.ndarray
    terminates: bool

    @property
    def last(self):
        return np.arange(len(self.action)) == len(self.action) - 1

    @property
    def terminated(self):
        return self.last & self.terminates

    @property
    def truncated(self):
        return self.last & (not self.terminates)

    def steps(self):
        flags = self.terminated, self.truncated
        return rp.Transition(self.seen[:-1], self.action, self.reward, *flags, self.seen[1:])


def random_episodes(seed):
    """With sparse rewards, a single step, terminations, and time limits of `LIMIT` steps."""
    rng = np.random.default_rng(seed)
    lengths = [1, 3, LIMIT, LIMIT, *rng.integers(1, LIMIT + 1, 4)]
    return [
        Episode(
            np.float32(100 * number + np.arange(length + 1))[:, None] * np.float32([1, -1]),
            rng.uniform(0.1, 1, (length, 2)).astype(np.float32),
            np.float32(rng.random(length) < 0.2),
            bool(length < LIMIT),
        )
        for number, length in enumerate([*rng.permutation(lengths), LIMIT], 1)
    ]


def all_steps(episodes):
    return streams.concatenated([episode.steps() for episode in episodes])


def without_finals(steps):
    """What is left of `steps` if the file has no final observations."""
    return steps.replace(next_obs=None)


def with_discounts(steps):
    """As from a file that has a column of discounts."""
    return steps.replace(env_discount=np.float32(~steps.terminated))


def never_terminated(steps):
    ends = steps.terminated | steps.truncated
    return steps.replace(terminated=np.zeros_like(ends), truncated=ends)


def in_dicts(steps, key):
    return steps.replace(obs={key: steps.obs}, next_obs={key: steps.next_obs})


class Written(NamedTuple):
    format: str
    tables: list[dict]
    save: Callable[[list[dict], Any], Any]
    """Makes a source of the tables, in a folder."""
    steps: rp.Transition
    markers: tuple[str, ...]
    arguments: dict = {}  # noqa: RUF012


def as_dict(tables, folder):
    return streams.concatenated(tables)


def as_list(tables, folder):
    return tables


def as_npz(tables, folder):
    np.savez_compressed(folder / "data.npz", **streams.concatenated(tables))
    return folder / "data.npz"


def as_npz_folder(tables, folder):
    for number, table in enumerate(tables):
        np.savez_compressed(folder / f"20240101T000000_{number}_5.npz", **table)
    return folder


def as_hdf5(tables, folder, name="data.hdf5"):
    with h5py.File(folder / name, "w") as file:
        file.update(streams.concatenated(tables))
    return folder / name


def split(tables, rows=3):
    """The same stream in parts that take no notice of episodes."""
    whole = streams.concatenated(tables)
    length = len(next(iter(whole.values())))
    return [streams.slice_leaves(whole, x, x + rows) for x in range(0, length, rows)]


def as_hdf5_shards(tables, folder):
    for number, part in enumerate(split(tables)):
        as_hdf5([part], folder, f"shard_{number}.hdf5")
    return folder


def chunk_name(time, number, successor, rows):
    return f"20240101T000000F{time}-{number:022}-{successor:022}-{rows}.npz"


def as_chunks(tables, folder):
    """DreamerV3's. Only the names' ids give their order."""
    for number, part in enumerate(split(tables), 1):
        name = chunk_name(number % 3, number, number + 1, len(part["action"]))
        np.savez_compressed(folder / name, **part)
    return folder


def as_parquet(tables, folder, name="data.parquet", **options):
    columns = {
        k: pa.array(x.tolist(), arrow_type(x)) for k, x in streams.concatenated(tables).items()
    }
    pq.write_table(pa.table(columns), folder / name, **{"row_group_size": 7} | options)
    return folder / name


def arrow_type(x):
    return pa.list_(arrow_type(x[0])) if x.ndim > 1 else pa.from_numpy_dtype(x.dtype)


def as_groups(prefix):
    def save(tables, folder):
        with h5py.File(folder / "data.h5", "w") as file:
            for number, table in enumerate(tables):
                file.create_group(f"{prefix}{5 * number}").update(table)
            if prefix == "data/demo_":
                file["mask/train"] = np.array([b"demo_0"])
        return folder / "data.h5"

    return save


def before(x, fill=0):
    """With a row for the reset."""
    return np.concatenate([np.full_like(x[:1], fill), x])


def after(x, fill=0):
    """With a row for the final observation."""
    return np.concatenate([x, np.full_like(x[:1], fill)])


def d4rl(episodes):
    tables = [
        {
            "observations": x.seen[:-1],
            "actions": x.action,
            "rewards": x.reward,
            "terminals": x.terminated,
            "timeouts": x.truncated,
            "infos/qpos": x.seen[:-1] / 2,
        }
        for x in episodes
    ]
    steps = without_finals(all_steps(episodes))
    return Written("d4rl", tables, as_hdf5, steps, ("terminals", "timeouts"))


def d4rl_v2(episodes):
    old = d4rl(episodes)
    tables = [
        x | {"next_observations": y.seen[1:]} for x, y in zip(old.tables, episodes, strict=True)
    ]
    return old._replace(tables=tables, steps=all_steps(episodes))


def antmaze(episodes):
    """The ant walks on after each termination, until the time limit."""
    whole = [x._replace(terminates=False) for x in episodes]
    tables = [x | {"terminals": (x["rewards"] > 0) & ~x["timeouts"]} for x in d4rl(whole).tables]
    steps = all_steps(whole)
    reached = (steps.reward > 0) & ~steps.truncated
    kept = without_finals(steps.replace(terminated=reached))
    return Written("d4rl-antmaze", tables, as_hdf5, kept, ("timeouts",), {"format": "d4rl-antmaze"})


def maze2d(episodes):
    """One unbroken walk, whose time limits only change the goal."""
    steps = never_terminated(all_steps(episodes))
    table = {"observations": steps.obs, "actions": steps.action, "rewards": steps.reward}
    table |= {"terminals": steps.terminated, "timeouts": steps.truncated, "infos/goal": steps.obs}
    steps = without_finals(steps)
    return Written("d4rl-maze2d", [table], as_hdf5, steps, (), {"format": "d4rl-maze2d"})


def _after_reset(x):
    return {
        "action": before(x.action),
        "reward": before(x.reward),
        "discount": before(np.float32(~x.terminated), 1),
    }


def drq(episodes):
    tables = [{"observation": x.seen, "physics": x.seen / 2} | _after_reset(x) for x in episodes]
    tables = [x | {name: x[name][:, None] for name in ("reward", "discount")} for x in tables]
    return Written("drq", tables, as_npz_folder, with_discounts(all_steps(episodes)), ("discount",))


def v_d4rl(episodes):
    tables = [
        {"observation": x.seen, "step_type": before(1.0 + x.last)} | _after_reset(x)
        for x in episodes
    ]
    steps = with_discounts(all_steps(episodes))
    return Written("v-d4rl", tables, as_hdf5, steps, ("step_type", "discount"))


def v_d4rl_shards(episodes):
    return v_d4rl(episodes)._replace(save=as_hdf5_shards, markers=())


STEP_FLAGS = ("is_first", "is_last", "is_terminal")


def _step_flags(x):
    flags = before(np.zeros_like(x.last), True), before(x.last), before(x.terminated)
    return dict(zip(STEP_FLAGS, flags, strict=True))


def rlds(episodes):
    tables = [
        {
            "observation": x.seen,
            "action": after(x.action),
            "reward": after(x.reward),
            "discount": after(np.float32(~x.terminated)),
        }
        | _step_flags(x)
        for x in episodes
    ]
    steps = with_discounts(all_steps(episodes))
    return Written("rlds", tables, as_dict, steps, STEP_FLAGS, {"format": "rlds"})


def rlds_episodes(episodes):
    """As `tfds.as_numpy` yields them, each with an iterator of single steps."""

    def save(tables, folder):
        def rows(table):
            return ({name: x[t] for name, x in table.items()} for t in range(len(table["action"])))

        return ({"steps": rows(table), "episode_id": 3} for table in tables)

    return rlds(episodes)._replace(save=save, arguments={})


def dreamer_v1(episodes):
    tables = [{"image": x.seen} | _after_reset(x) for x in episodes]
    steps = in_dicts(all_steps(episodes), "image")
    return Written("dreamer", tables, as_npz_folder, with_discounts(steps), ("discount",))


def dreamer_v2(episodes):
    tables = [
        {"image": x.seen, "action": before(x.action), "reward": before(x.reward)}
        | {"log_achievement": before(x.reward)}
        | _step_flags(x)
        for x in episodes
    ]
    steps = in_dicts(all_steps(episodes), "image")
    return Written("dreamer", tables, as_npz_folder, steps, STEP_FLAGS)


def dreamer_v3(episodes):
    """One chunk of its replay."""
    tables = [
        {"image": x.seen, "action": after(x.action), "reward": before(x.reward)}
        | {"stepid": np.zeros((len(x.seen), 20), np.uint8), "dyn/deter": x.seen}
        | _step_flags(x)
        for x in episodes
    ]
    return Written("dreamerv3", tables, as_npz, dreamer_v2(episodes).steps, STEP_FLAGS)


def dreamer_v3_chunks(episodes):
    return dreamer_v3(episodes)._replace(save=as_chunks, markers=())


def _unrewarded(episodes):
    steps = never_terminated(all_steps(episodes))
    return steps.replace(reward=np.zeros_like(steps.reward))


def ogbench(episodes):
    tables = [
        {
            "observations": x.seen,
            "actions": after(x.action, 0.5),
            "terminals": before(x.last),
            "qpos": x.seen / 2,
        }
        for x in episodes
    ]
    return Written("ogbench", tables, as_npz, _unrewarded(episodes), ("terminals",))


def ogbench_compact(episodes):
    tables = [
        {
            "observations": x.seen,
            "actions": after(x.action, 0.5),
            "terminals": np.float32(after(x.last, True)),
            "valids": np.float32(~before(x.last)),
        }
        for x in episodes
    ]
    return Written("ogbench", tables, as_dict, _unrewarded(episodes), ("terminals", "valids"))


def ogbench_single_task(episodes):
    """A reward is a success. It stops the bootstrap, and the trajectory goes on."""
    episodes = [x._replace(terminates=bool(x.reward[-1])) for x in episodes]
    episodes[-1].reward[0] = 1
    tables = [
        {
            "observations": x.seen[:-1],
            "next_observations": x.seen[1:],
            "actions": x.action,
            "rewards": x.reward,
            "terminals": np.float32(x.last),
            "masks": 1 - x.reward,
        }
        for x in episodes
    ]
    steps = all_steps(episodes)
    # Without `masks`, this is just what d4rl.qlearning_dataset returns.
    markers = ("terminals",)
    return Written(
        "ogbench", tables, as_dict, steps.replace(env_discount=1 - steps.reward), markers
    )


def robomimic(episodes):
    tables = [
        {
            "obs/pos": x.seen[:-1],
            "next_obs/pos": x.seen[1:],
            "states": x.seen[:-1] / 2,
            "actions": x.action,
            "rewards": np.float64(x.terminated),
            "dones": np.int64(x.terminated),
        }
        for x in episodes
    ]
    steps = in_dicts(all_steps(episodes), "pos")
    steps = steps.replace(reward=np.float32(steps.terminated))
    return Written("robomimic", tables, as_groups("data/demo_"), steps, ("dones",))


def maniskill(episodes):
    """It plays on after a success."""
    tables = [
        {
            "obs": x.seen,
            "actions": x.action,
            "rewards": x.reward,
            "terminated": x.terminated | (x.reward > 0),
            "truncated": x.truncated,
            "success": x.terminated | (x.reward > 0),
            "env_states/actors/cube": x.seen / 2,
        }
        for x in episodes
    ]
    steps = all_steps(episodes)
    steps = steps.replace(terminated=steps.terminated | (steps.reward > 0))
    return Written("maniskill", tables, as_groups("traj_"), steps, ("terminated", "truncated"))


def stable_baselines(episodes):
    tables = [
        {
            "obs": x.seen[:-1],
            "actions": x.action,
            "rewards": np.float64(x.reward),
            "episode_starts": x.last[::-1],
            "episode_returns": x.reward.sum(keepdims=True),
        }
        for x in episodes
    ]
    steps = without_finals(never_terminated(all_steps(episodes)))
    told = {"columns": {"terminated": None}}
    return Written("stable-baselines", tables, as_npz, steps, ("episode_starts",), told)


def stable_baselines_with_its_limit(episodes):
    # With the marker gone, time_limit= would be a false claim that there are no other ends.
    return stable_baselines(episodes)._replace(
        steps=without_finals(all_steps(episodes)), arguments={"time_limit": LIMIT}, markers=()
    )


def as_minari(tables, folder, name="test/written-v0", **spaces):
    box = gym.spaces.Box(-np.inf, np.inf, (2,))
    buffers = [minari.data_collector.EpisodeBuffer(**table) for table in tables]
    with warnings.catch_warnings(action="ignore"):
        spaces = {"observation_space": box, "action_space": box} | spaces
        return minari.create_dataset_from_buffers(name, buffers, **spaces)


def minari_dataset(episodes):
    tables = [
        {
            "observations": x.seen,
            "actions": x.action,
            "rewards": x.reward,
            "terminations": x.terminated,
            "truncations": x.truncated,
        }
        for x in episodes
    ]
    return Written("minari", tables, as_minari, all_steps(episodes), ())


def as_vault(tables, folder):
    """Two envs with the same steps."""
    rows = jax.tree.map(lambda x: jax.numpy.stack([x, x]), streams.concatenated(tables))
    length = jax.tree.leaves(rows)[0].shape[1]
    state = flashbax.buffers.trajectory_buffer.TrajectoryBufferState(
        experience=rows, current_index=length, is_full=False
    )
    with contextlib.redirect_stdout(io.StringIO()):
        Vault("test.vlt", rows, str(folder), "first").write(state)
    return folder / "test.vlt/first"


def vault(episodes):
    tables = [
        {"obs": x.seen[:-1], "action": x.action, "reward": x.reward, "done": x.last}
        for x in episodes
    ]
    steps = streams.concatenated([without_finals(all_steps(episodes))] * 2)
    # As for Stable Baselines, `done` cannot go while time_limit= stays.
    return Written("columns", tables, as_vault, steps, (), {"time_limit": LIMIT})


def og_marl(episodes):
    """Two agents, each with its own flags."""

    def each(x):
        return np.stack([x, x], axis=1)

    tables = [
        {"observations": x.seen[:-1], "actions": x.action, "rewards": each(x.reward)}
        | {"terminals": each(np.float32(x.terminated)), "truncations": each(x.truncated)}
        | {"infos": {"state": x.seen[:-1]}}
        for x in episodes
    ]
    steps = vault(episodes).steps
    steps = steps.replace(reward=each(steps.reward), active=each(steps.reward >= 0))
    steps = steps.replace(env_discount=each(np.float32(~steps.terminated)))
    return Written("vault", tables, as_vault, steps, ("terminals", "truncations"))


def as_zarr(tables, folder, name="data.zarr", zarr_format=2):
    """As diffusion-policy's `ReplayBuffer` lays out its store."""
    path = folder / name
    kind = zarr.storage.ZipStore if name.endswith(".zip") else zarr.storage.LocalStore
    with kind(path, **{"mode": "w"} if name.endswith(".zip") else {}) as store:
        root = zarr.create_group(store, zarr_format=zarr_format)
        blosc = {"compressors": {"id": "blosc", "cname": "zstd"}} if zarr_format == 2 else {}
        for key, x in streams.concatenated(tables).items():
            root.create_array(f"data/{key}", data=x, chunks=(4, *x.shape[1:]), **blosc)
        root.create_array("meta/episode_ends", data=np.cumsum([len(x["action"]) for x in tables]))
    return path


def diffusion_policy(episodes):
    tables = [{"state": x.seen[:-1], "action": x.action} for x in episodes]
    steps = without_finals(in_dicts(_unrewarded(episodes), "state"))
    return Written("diffusion-policy", tables, as_zarr, steps, ())


def isaac_lab(episodes):
    """Its Mimic demonstrations have no rewards and no flags."""
    tables = [
        {"obs/pos": x.seen[:-1], "actions": x.action, "processed_actions": 2 * x.action}
        | {"initial_state/robot": x.seen[:1], "states/robot": x.seen[1:]}
        for x in episodes
    ]
    steps = without_finals(in_dicts(_unrewarded(episodes), "pos"))
    return Written("isaac-lab", tables, as_groups("data/demo_"), steps, ())


def rllib(episodes):
    tables = [
        {"obs": x.seen[:-1], "new_obs": x.seen[1:], "actions": x.action, "rewards": x.reward}
        | {"terminateds": x.terminated, "truncateds": x.truncated, "action_logp": x.reward}
        | {"eps_id": np.full(len(x.action), f"{number:032x}")}
        for number, x in enumerate(episodes)
    ]
    return Written("rllib", tables, as_parquet, all_steps(episodes), ("terminateds", "truncateds"))


def parquet(episodes):
    tables = [
        {"obs": x.seen[:-1], "next_obs": x.seen[1:], "action": x.action, "reward": x.reward}
        | {"terminated": x.terminated, "truncated": x.truncated}
        for x in episodes
    ]
    return Written("columns", tables, as_parquet, all_steps(episodes), ("terminated", "truncated"))


WRITERS = [
    d4rl,
    d4rl_v2,
    antmaze,
    maze2d,
    minari_dataset,
    drq,
    v_d4rl,
    v_d4rl_shards,
    rlds,
    rlds_episodes,
    dreamer_v1,
    dreamer_v2,
    dreamer_v3,
    dreamer_v3_chunks,
    ogbench,
    ogbench_compact,
    ogbench_single_task,
    robomimic,
    maniskill,
    stable_baselines,
    stable_baselines_with_its_limit,
    vault,
    og_marl,
    diffusion_policy,
    isaac_lab,
    rllib,
    parquet,
]
