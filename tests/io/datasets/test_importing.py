"""Every usual form of one small dataset gives the same buffer."""

import contextlib
import zipfile

import h5py
import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxreplay as rp
from jaxreplay.io import streams
from jaxreplay.io.datasets.columns import StepBlock
from jaxreplay.io.datasets.filling import FillPlan
from tests import helpers
from tests.io import scene
from tests.io.scene import assert_same

pytestmark = pytest.mark.filterwarnings("error:load_dataset")

SEEN = [[1, 2, 3, 4, 5], [10, 11, 11], [20, 21, 22, 23, 24]]
"""Three episodes: a time limit of 4, a termination, and the time limit again."""
ROWS = np.arange(10)
ENDS = np.isin(ROWS, [3, 5, 9])


def vectors(values):
    return np.float32(values)[:, None] * np.float32([1, -1])


CLEAN = {
    "observations": vectors([x for seen in SEEN for x in seen[:-1]]),
    "actions": np.int32(ROWS + 1),
    "rewards": np.float32(ROWS + 1) / 2,
    "terminals": ROWS == 5,
    "timeouts": np.isin(ROWS, [3, 9]),
    "next_observations": vectors([x for seen in SEEN for x in seen[1:]]),
}
STEPS = rp.Transition(*CLEAN.values())
DISCOUNTED = STEPS.replace(env_discount=np.float32(ROWS != 5))
EPISODES = [
    {name: x[rows] for name, x in CLEAN.items()} for rows in (slice(4), slice(4, 6), slice(6, 10))
]


def changed(table=CLEAN, **columns):
    return {name: x for name, x in (table | columns).items() if x is not None}


def renamed(*names):
    return dict(zip(names, CLEAN.values(), strict=True))


def loaded(source, **options):
    episodes = rp.export_episodes(*rp.load_dataset(source, **options))
    return streams.concatenated(list(episodes))


def as_hdf5(path, table):
    with h5py.File(path, "w") as file:
        for name, column in table.items():
            file.create_dataset(name, data=column, compression="gzip" if column.ndim else None)
    return path


def as_npz(path, table):
    with path.open("wb") as file:
        np.savez_compressed(file, **table)
    return path


FORMS = {"dict": lambda path, table: table, "hdf5": as_hdf5, "npz": as_npz}
VARIANTS = {
    "clean": CLEAN,
    "int flags": changed(terminals=np.int64(ROWS == 5), timeouts=np.uint8(CLEAN["timeouts"])),
    "float flags": changed(terminals=1.0 * (ROWS == 5), timeouts=np.float32(CLEAN["timeouts"])),
    "n by 1": {name: x.reshape(10, -1) for name, x in CLEAN.items()},
    "64 bits": {k: x.astype(f"{x.dtype.kind}8") if x.itemsize > 1 else x for k, x in CLEAN.items()},
    "big-endian": {name: x.astype(x.dtype.newbyteorder(">")) for name, x in CLEAN.items()},
    "Fortran order": {name: np.asfortranarray(x) for name, x in CLEAN.items()},
    "no timeouts": changed(timeouts=None),
    "unfinished": changed(timeouts=ROWS == 3),
    "singular": renamed("observation", "action", "reward", "terminal", "timeout", "next_obs"),
    "gymnasium": renamed("obs", "actions", "rewards", "terminations", "truncations", "next_obs"),
    "capitals": {name.title(): x for name, x in CLEAN.items()},
    "states": renamed("states", "actions", "rewards", "terminated", "truncated", "next_states"),
    "dones for terminals": changed(terminals=None, dones=ROWS == 5),
    "dones and timeouts": changed(terminals=None, dones=ENDS),
    "dones and terminals": changed(timeouts=None, dones=ENDS),
    "extra keys": changed(
        **{"infos/qpos": np.zeros((3, 2)), "state": ROWS, "notes": np.bytes_("SAC")}
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_the_same_steps(tmp_path, form, variant):
    assert_same(loaded(FORMS[form](tmp_path / "mes données.bin", VARIANTS[variant])), STEPS)


@pytest.mark.thorough
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("chunk", [1, 3, 10])
def test_without_final_observations_every_step_is_kept(tmp_path, shrink, form, chunk):
    shrink(chunk_steps=chunk)
    absent = changed(next_observations=None)
    for table, options in [
        (absent, {}),
        (changed(absent, timeouts=ROWS == 3), {}),
        (changed(absent, timeouts=None), {"time_limit": 4}),
        (changed(absent, timeouts=None, terminals=None, dones=ENDS), {"time_limit": 4}),
        (CLEAN, {"final_obs": "missing"}),
        (CLEAN, {"columns": {"next_obs": None}}),
    ]:
        source = FORMS[form](tmp_path / "x", table)
        assert_same(loaded(source, **options), STEPS.replace(next_obs=None))


def drq(episode):
    def padded(x, first=0):
        return np.concatenate([[first], x]).astype(x.dtype)[:, None]

    return {
        "observation": np.concatenate([episode["observations"][:1], episode["next_observations"]]),
        "action": padded(episode["actions"]),
        "reward": padded(episode["rewards"]),
        "discount": padded(np.float32(~episode["terminals"]), 1),
        "physics": np.zeros(3),
    }


def test_a_folder_as_drq_writes_it(tmp_path):
    for number, episode in zip((2, 10, 11), EPISODES, strict=True):
        as_npz(tmp_path / f"20240101T000000_{number}_4.npz", drq(episode))
    (tmp_path / "._20240101T000000_2_4.npz").write_text("left by a Mac")
    assert_same(loaded(str(tmp_path)), DISCOUNTED)


def test_discounts_that_say_more_than_the_flags_are_kept():
    episodes = [drq(episode) for episode in EPISODES]
    episodes[2]["discount"][1] = 0.5
    assert loaded(episodes).env_discount.tolist() == [1, 1, 1, 1, 1, 0, 0.5, 1, 1, 1]
    with pytest.raises(ValueError, match="has discounts, but the example"):
        loaded(episodes, example=jax.tree.map(lambda x: x[0], STEPS))


@pytest.mark.parametrize("container", [list, iter])
@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        drq,
        lambda x: changed(x, observations=drq(x)["observation"], next_observations=None),
        lambda x: {name: column.tolist() for name, column in changed(x, timeouts=None).items()},
        lambda x: rp.Transition(*x.values()),
    ],
    ids=["columns", "drq", "one more observation", "lists", "transitions"],
)
def test_episodes_in_any_iterable(container, form):
    expected = DISCOUNTED if form is drq else STEPS
    assert_same(loaded(container([form(episode) for episode in EPISODES])), expected)


def test_groups_extras_and_an_example(tmp_path):
    table = changed(observations=None, next_observations=None, actions=np.float64(ROWS + 1))
    table |= {
        "eyes/a": CLEAN["observations"],
        "after/a": CLEAN["next_observations"],
        "infos/n": ROWS,
    }
    expected = STEPS.replace(
        obs={"a": STEPS.obs},
        next_obs={"a": STEPS.next_obs},
        extras={"infos/n": np.int8(ROWS[:, None])},
    )
    options = {"columns": {"obs": "eyes", "next_obs": "after"}, "extras": ["infos/n"]}
    for write in (as_hdf5, as_npz):
        example = jax.tree.map(lambda x: x[0], expected)
        assert_same(loaded(write(tmp_path / "x", table), example=example, **options), expected)


def test_it_is_sized_to_fit_even_unrelated_steps_whose_stacks_do_not_overlap(capsys):
    obs, next_obs = np.random.default_rng(0).integers(0, 256, (2, 100, 4), np.uint8)
    table = {"obs": obs, "next_obs": next_obs, "action": obs[:, 0], "reward": obs[:, 0]}
    table["terminated"] = np.zeros(100)
    buffer, state = rp.load_dataset(table, frame_stack=rp.FrameStack(2), progress=True)
    assert buffer.capacity == buffer.size(state) == 100
    assert "Loading: 100%" in capsys.readouterr().err
    assert_same(buffer.read_all(state).data.next_obs[0], next_obs)


def test_a_small_capacity_keeps_the_newest_and_says_so():
    with pytest.warns(UserWarning, match="kept the newest 8 of 10 steps"):
        assert_same(loaded(CLEAN, capacity=8), streams.slice_leaves(STEPS, 2, None))


def short_episodes(steps, length):
    rows = np.arange(steps)
    flags = {"terminated": rows % length == length - 1, "truncated": rows < 0}
    return {
        "obs": 1.0 * rows,
        "next_obs": rows + 1.0 - flags["terminated"] / 2,
        "action": rows,
    } | flags


def test_a_given_buffer_holds_short_episodes_or_refuses_them():
    table = short_episodes(1000, 2)
    buffer, state = rp.load_dataset(table, rp.Buffer(1000))
    assert buffer.size(state) == 1000
    with pytest.raises(ValueError, match=r"of 1,000 steps. Give it mean_episode_length=2.0\."):
        rp.load_dataset(table, rp.Buffer(1000, mean_episode_length=100))
    with pytest.raises(ValueError, match=r"one env gets 6 of the 10 steps.* capacity of 12"):
        rp.load_dataset(CLEAN, rp.Buffer(10, num_envs=2))


def test_steps_that_compression_has_no_room_for_are_refused():
    noise = np.random.default_rng(0).integers(0, 256, (201, 32, 32), np.uint8)
    table = {"obs": noise, "action": np.arange(200), "terminated": np.zeros(200)}
    with pytest.raises(ValueError, match=r"of 200 steps. Give it a compression of a lower ratio"):
        rp.load_dataset(table, compression=rp.ChangedTiles(8))


def test_room_that_is_left_for_online_steps_is_as_safe_as_a_default_buffers():
    buffer, state = rp.load_dataset(short_episodes(200, 100), capacity=400)
    assert buffer == rp.Buffer(400)
    x, ends = np.arange(400, dtype=np.float32)[:, None], np.ones((400, 1), bool)
    state = buffer.extend(state, rp.Transition(x, np.int32(x), x, ends, ~ends, -x))
    assert buffer.size(state) == 400


@pytest.mark.parametrize("capacity", [None, 1000, 2000])
def test_with_no_room_for_online_steps_the_reserve_fits_the_episodes(capacity):
    settings = {} if capacity is None else {"capacity": capacity}
    with pytest.warns(match="kept the newest") if capacity == 1000 else contextlib.nullcontext():
        buffer, state = rp.load_dataset(short_episodes(2000, 100), **settings)
    assert buffer.mean_episode_length == 100 and buffer.size(state) == (capacity or 2000)


def test_a_capped_reserve_is_raised_if_the_dataset_needs_more():
    """Nothing is allocated. The newest steps, which a small capacity keeps, are the short ones."""
    frames = np.broadcast_to(np.uint8(0), (40, 2**24))
    first = (np.arange(40) == 0) | (np.arange(40) >= 20)
    plan = FillPlan(rp.Buffer(1, frame_stack=rp.FrameStack(1)), None)
    plan.count(
        StepBlock("", rp.Transition(frames, first, 1.0 * first, first, first, frames), first)
    )
    assert plan.buffer(20).mean_episode_length == 1
    assert plan.buffer(4000).mean_episode_length == 1.9


@pytest.mark.thorough
def test_episodes_are_dealt_whole_to_envs_and_shards():
    buffer, state = rp.load_dataset(CLEAN, num_envs=2, view=rp.NStep(2))
    assert (buffer.capacity, buffer.view, buffer.sizes(state).tolist()) == (12, rp.NStep(2), [4, 6])
    sharded = buffer.shard(Mesh(jax.devices()[:2], ("envs",)), "envs")
    assert_same(loaded(CLEAN, buffer=sharded), STEPS)


@pytest.mark.thorough
def test_large_arrays_go_straight_to_the_device_of_a_placed_buffer(shrink):
    shrink(large_array_bytes=0)
    device, buffer = jax.devices()[1], rp.Buffer(10)
    for placed in (buffer.on(device), buffer.shard(Mesh([device], ("envs",)), "envs")):
        assert_same(loaded(CLEAN, buffer=placed), STEPS)
    assert not any(x.committed for x in jax.tree.leaves(rp.load_dataset(CLEAN)[1]))


@pytest.mark.thorough
def test_exported_episodes_come_back_bit_for_bit(shrink):
    shrink(chunk_steps=12)
    buffer = scene.make()
    state = scene.played(buffer)
    episodes, batch = list(rp.export_episodes(buffer, state)), scene.contents(buffer, state)
    starts = batch.data.first | (np.arange(12) == 0)
    lengths = np.diff([*np.flatnonzero(starts[batch.valid]), 19])
    assert [len(episode.reward) for episode in episodes] == lengths.tolist()
    records = jax.device_get(buffer.read_all(state).data)
    assert_same(streams.concatenated(episodes), jax.tree.map(lambda x: x[batch.valid], records))
    back = rp.load_dataset(iter(episodes), frame_stack=scene.STACK)
    assert_same(list(rp.export_episodes(*back)), episodes)


def test_the_export_of_a_full_ring():
    buffer = rp.Buffer(4)
    state = helpers.filled(buffer, helpers.column([0, 1]), helpers.column([2, 3]))
    assert [x.tolist() for x in rp.export_episodes(buffer, state)] == [[0, 1, 2, 3]]
    state = buffer.extend(state, helpers.column([4, 5]))
    assert [x.tolist() for x in rp.export_episodes(buffer, state)] == [[2, 3, 4, 5]]


def test_next_observations_that_never_show_a_reset_are_asked_about():
    joined = changed(next_observations=np.roll(CLEAN["observations"], -1, axis=0))
    with pytest.raises(ValueError, match=r"equals the following episode's first.* final_obs="):
        rp.load_dataset(joined)
    assert len(loaded(joined, final_obs="stored").obs) == 10


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (changed(actions=ROWS[1:]), "unequal length: 'actions' has 9 rows, but 'rewards' has 10"),
        (
            changed(observations=vectors(range(11)), next_observations=None),
            "an episode ends in row 3",
        ),
        (changed(terminals=ROWS / 2), "'terminals' holds 0.5 in row 1"),
        (changed(terminals=np.full(10, np.nan)), "'terminals' holds nan in row 0"),
        (changed(terminals=np.zeros((10, 3))), "one flag per row"),
        (changed(actions=ROWS + 2**40), "'actions' holds 1099511627776, which does not fit"),
        (changed(actions=np.array(["left"] * 10)), "holds only rows of numbers"),
        (changed(actions=[[1], [1, 2]]), "rows of 'actions' differ in shape"),
        (changed(next_observations=ROWS), "but the next ones are"),
        (
            [EPISODES[0], changed(EPISODES[1], actions=np.zeros((2, 3)))],
            r"episode 1, .*shape \(3,\)",
        ),
        (
            [EPISODES[0], changed(EPISODES[1], actions=[0.5, 1])],
            "episode 1, .* 0.5, which does not fit",
        ),
        ([helpers.episode([1, 2])], "only a time axis"),
        (streams.slice_leaves(CLEAN, 0, 0), "no complete steps"),
        ([], "no complete steps"),
    ],
)
def test_bad_data(source, message):
    with pytest.raises(ValueError, match=message):
        rp.load_dataset(source)


def test_bad_sources_and_arguments(tmp_path):
    for kind, message, source, options in [
        (FileNotFoundError, "there is no", tmp_path / "nothing.hdf5", {}),
        (FileNotFoundError, "has no .npz, HDF5 or Parquet files", tmp_path, {}),
        (TypeError, "source is a int", 3, {}),
        (TypeError, "episode 0 is a int", [3], {}),
        (TypeError, "veiw", CLEAN, {"veiw": rp.Items()}),
        (TypeError, "either an rp.Buffer", CLEAN, {"buffer": rp.Buffer(3), "view": rp.Items()}),
        (ValueError, "a key of columns", CLEAN, {"columns": {"observations": "obs"}}),
        (ValueError, "goes in extras= or ignore=", CLEAN, {"columns": {"timeouts": None}}),
        (TypeError, "a list of names", CLEAN, {"columns": {"reward": ["a", "b"]}}),
        (TypeError, "take columns' names, not 3", CLEAN, {"ignore": [3]}),
        (ValueError, r"names \['timeout'\], which no table has", CLEAN, {"ignore": "timeout"}),
        (ValueError, "decode=False is only for the cameras", CLEAN, {"decode": False}),
        (ValueError, "only for the cameras", CLEAN, {"image_size": (64, 64)}),
        (ValueError, "time_limit must be at least 1", CLEAN, {"time_limit": 0}),
    ]:
        with pytest.raises(kind, match=message):
            rp.load_dataset(source, **options)


@pytest.mark.parametrize("write", [as_hdf5, as_npz])
def test_a_truncated_file(tmp_path, write):
    path = write(tmp_path / "x", CLEAN)
    path.write_bytes(cut := path.read_bytes()[:-200])
    with pytest.raises(ValueError, match="truncated"):
        rp.load_dataset(path)
    assert path.read_bytes() == cut


def test_a_corrupted_npz(tmp_path):
    np.savez(path := tmp_path / "x.npz", **CLEAN)
    path.write_bytes(path.read_bytes().replace(CLEAN["rewards"].tobytes(), bytes(40)))
    with pytest.raises(ValueError, match=r"rewards\.npy is damaged: Bad CRC"):
        rp.load_dataset(path)
    np.savez(path, **CLEAN)
    path.write_bytes(b"timeoutz".join(path.read_bytes().rsplit(b"timeouts", 1)))
    with pytest.raises(ValueError, match="damaged: File name in directory"):
        rp.load_dataset(path)


@pytest.mark.parametrize("shape", [(10**13,), (10, 10**6, 10**6)])
def test_a_header_that_cannot_fit_is_refused_before_anything_is_read(tmp_path, shape):
    with (
        h5py.File(tmp_path / "x.h5", "w") as file,
        zipfile.ZipFile(tmp_path / "x.npz", "w") as zipped,
    ):
        for name in CLEAN:
            size = shape if "observations" in name else shape[:1]
            file.create_dataset(name, size, "f4", chunks=True)
            with zipped.open(f"{name}.npy", "w") as member:
                header = {"descr": "<f4", "fortran_order": False, "shape": size}
                np.lib.format.write_array_header_1_0(member, header)
    for options in ({}, {"capacity": 10}):
        with pytest.raises(ValueError, match=r"would need .* TB, but this machine has"):
            rp.load_dataset(tmp_path / "x.h5", **options)
    with pytest.raises(ValueError, match="its header claims the shape"):
        rp.load_dataset(tmp_path / "x.npz")


@pytest.mark.parametrize(
    ("column", "value", "stored"),
    [
        ("obs", np.float32(1e5), np.float16),
        ("obs", np.int32(2049), np.float16),
        ("obs", np.int32(2**24 + 1), np.float32),
        ("obs", np.float64(1e39), np.float32),
        ("reward", np.int32(2**24 + 1), np.float32),
    ],
    ids=str,
)
def test_a_value_that_add_would_refuse_is_refused(column, value, stored):
    table = {"obs": np.zeros(2), "action": [0], "reward": [0.0], "terminated": [True]}
    table[column] = np.full(len(table[column]), value)
    example = rp.Transition(stored(0), 0, 0.0, False, False, stored(0))
    with pytest.raises(ValueError, match=f"which does not fit {np.dtype(stored)}"):
        rp.load_dataset([table], example=example)


def test_an_example_rounds_floats_that_are_in_its_range():
    table = {"obs": np.array([0.1, np.inf]), "action": [0], "reward": [3], "terminated": [True]}
    example = rp.Transition(np.float16(0), 0, 0.0, False, False, np.float16(0))
    buffer, state = rp.load_dataset([table], example=example)
    data = buffer.read_all(state).data
    assert (data.obs.item(), data.next_obs.item()) == (np.float16(0.1), np.inf)


@pytest.mark.parametrize("mask", ["valid", "first"])
def test_a_trajectorys_masks_must_be_flags(mask):
    x, no = np.zeros(2), np.zeros(2, bool)
    with pytest.raises(ValueError, match=f"{mask}' holds 0.5 in row 1"):
        rp.load_dataset([rp.Trajectory(x, x, x, no, no, x, **{mask: np.array([1, 0.5])})])
