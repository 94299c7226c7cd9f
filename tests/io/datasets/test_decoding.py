"""`LeRobot.decode` gives any batch its pictures."""

import gc
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxreplay as rp
from jaxreplay.io.datasets.lerobot import decoders
from tests.io.datasets.reading import read
from tests.io.datasets.recordings import CAMERA, Recording, said, write_video
from tests.io.scene import assert_same

HISTORY = rp.Window({"obs": [-1, 0], "action": range(3)})


@pytest.fixture
def recording(tmp_path):
    recording = Recording(tmp_path / "robot", (4, 2, 6))
    recording.write()
    return recording


def numbers_of(source):
    return read(source, decode=False).obs[CAMERA]


def replay_of(source):
    return rp.load_dataset(source, rp.Replay(rp.Buffer(12, view=HISTORY), seed=0), decode=False)


@pytest.mark.thorough
def test_under_any_view_a_batch_is_as_if_it_had_been_decoded_first(recording):
    source, index = rp.LeRobot(recording.folder, (8, 12)), rp.Index(0, np.arange(14).reshape(2, 7))
    (buffer, first), (_, later) = (rp.load_dataset(source, decode=x) for x in (True, False))
    stored = buffer.read_all(later).data.obs[CAMERA]
    assert (stored.dtype, stored.shape) == (np.int32, (1, 12))
    zeros = rp.Window({"obs": {CAMERA: [-2, 0, 1]}}, pad="zeros")
    for view in (
        rp.Items(),
        rp.NStep(2),
        rp.Sequences(3),
        HISTORY,
        zeros,
        rp.Window({"action": 0}),
    ):
        decoded = source.decode(buffer.read(later, index, view=view))
        assert_same(decoded, buffer.read(first, index, view=view))


def test_threads_decode_an_epoch_in_order_and_a_checkpoint_needs_no_load(recording, tmp_path):
    replay_of(rp.LeRobot(recording.folder)).save(tmp_path / "saved")
    replay = rp.Replay.load(tmp_path / "saved")
    source = pickle.loads(pickle.dumps(rp.LeRobot(recording.folder.rename(tmp_path / "moved"))))
    plain = replay.batches(3, epochs=2, seed=0)
    decoded = replay.batches(3, prefetch=4, epochs=2, seed=0, transform=source.decode)
    for numbered, batch in zip(plain, decoded, strict=True):
        assert said(batch.data["obs"][CAMERA]) == numbered.data["obs"]["observation.state"].tolist()


def cut_short(path):
    write_video(path, range(6, 11))


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-4])


def overwritten(path):
    path.write_bytes(path.read_bytes()[:-60] + bytes(60))


def unknown_codec(path):
    path.write_bytes(path.read_bytes().replace(b"avc1", b"none"))


@pytest.mark.parametrize("damage", [Path.unlink, cut_short, cut_off, overwritten, unknown_codec])
def test_a_bad_video_fails_only_the_batches_that_need_it(recording, damage):
    source = rp.LeRobot(recording.folder)
    damage(recording.video(2))
    batches, errors, rows = replay_of(source).batches(1, epochs=1, transform=source.decode), [], []
    for _ in range(12):
        try:
            obs = next(batches).data["obs"]
        except ValueError as error:
            errors.append(str(error))
        else:
            assert said(obs[CAMERA]) == obs["observation.state"].tolist()
            rows.append(said(obs[CAMERA])[0][1])
    assert set(range(6)) <= set(rows) and 11 not in rows
    assert all("2.mp4', frame " in x and " of episode 2 cannot be read" in x for x in errors)


def test_frame_numbers_of_another_source_are_refused(recording, tmp_path):
    twin = Recording(tmp_path / "twin", (4, 2, 6), first_grey=12).write()
    (twin / "meta/stats.json").write_text('{"action": {"mean": [3]}}')
    shorter = Recording(tmp_path / "shorter", (4, 2, 5)).write()
    numbers = {CAMERA: numbers_of(rp.LeRobot(recording.folder))}
    for paths in (twin, shorter, [twin, recording.folder]):
        with pytest.raises(ValueError, match="not one of this source's frame numbers"):
            rp.LeRobot(paths).decode(numbers)


def test_a_window_takes_one_seek_and_each_frame_is_converted_once(recording, monkeypatch):
    write_video(recording.video(2), range(6, 12), options={"g": "100", "sc_threshold": "0"})
    source, seeks, frames = rp.LeRobot(recording.folder), [], []
    numbers = numbers_of(source)
    source.decode({CAMERA: numbers[0]})
    for name, calls in (("_seek", seeks), ("frame_at", frames)):
        method = getattr(decoders.Decoder, name)
        monkeypatch.setattr(
            decoders.Decoder, name, lambda *x, f=method, calls=calls: calls.append(1) or f(*x)
        )
    batch = {"obs": {CAMERA: numbers[[8, 8, 9]]}, "next_obs": {CAMERA: numbers[[9, 11]]}}
    assert said(source.decode(batch)["next_obs"][CAMERA]) == [9, 11]
    assert (len(seeks), len(frames)) == (1, 3)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="It counts open files as Linux does")
def test_few_videos_stay_open_and_none_outlasts_the_source(tmp_path, monkeypatch):
    def open_videos():
        return sum(x.resolve().is_relative_to(tmp_path) for x in Path("/proc/self/fd").iterdir())

    monkeypatch.setattr(decoders, "_MOST_IDLE_DECODERS", 3)
    source = rp.LeRobot(Recording(tmp_path, (1,) * 10).write())
    read(source)
    assert open_videos() == 0
    assert said(source.decode({CAMERA: numbers_of(source)})[CAMERA]) == list(range(10))
    assert open_videos() == 3
    del source
    gc.collect()
    assert open_videos() == 0


def test_pictures_go_where_their_numbers_are(recording):
    source, mesh = rp.LeRobot(recording.folder), Mesh(jax.devices()[:2], ("batch",))
    numbers = numbers_of(source)
    shardings = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("batch",)))
    for place in (None, jax.devices()[1], *shardings):
        placed = jax.device_put(numbers, place)
        pictures = source.decode({CAMERA: placed})[CAMERA]
        assert (pictures.sharding, pictures.committed) == (placed.sharding, placed.committed)
        assert said(pictures) == list(range(12))


def test_batches_may_be_inside_a_pytree(recording):
    batch = replay_of(source := rp.LeRobot(recording.folder)).sample(3)
    assert_same(source.decode({"offline": (batch, 1)}), {"offline": (source.decode(batch), 1)})


def test_a_pickled_source_does_not_depend_on_the_working_directory(recording, monkeypatch):
    monkeypatch.chdir(recording.folder)
    pickled = pickle.dumps(rp.LeRobot("."))
    monkeypatch.chdir("meta")
    assert pickle.loads(pickled).tasks == ("a", "b")


def test_a_first_batch_with_no_valid_row_is_black(recording):
    recording.data(0).unlink(), recording.video(1).unlink()
    pictures = rp.LeRobot(recording.folder).decode({CAMERA: np.zeros(2, np.int32)})[CAMERA]
    assert_same(pictures, np.zeros((2, 32, 32, 3), np.uint8))


def test_misuse_is_named(recording):
    folder, source = recording.folder, rp.LeRobot(recording.folder)
    batch = {CAMERA: numbers_of(source)}
    for kind, message, call in [
        (TypeError, "must be int32 frame numbers", lambda: source.decode(source.decode(batch))),
        (TypeError, "outside jit", lambda: jax.jit(source.decode)(batch)),
        (TypeError, r"must be \(height, width\)", lambda: rp.LeRobot(folder, 64)),
        (TypeError, "cannot be in a list", lambda: read([source, source])),
        (FileNotFoundError, "Nothing is downloaded", lambda: rp.LeRobot("lerobot/pusht")),
        (ValueError, "paths is empty", lambda: rp.LeRobot([])),
        (ValueError, "image_size= to rp.LeRobot", lambda: read(source, image_size=(8, 8))),
        (ValueError, "to rp.LeRobot", lambda: read(folder, image_size=(8, 8), decode=False)),
        (ValueError, "keep its name", lambda: read(source, decode=False, columns={"obs": CAMERA})),
    ]:
        with pytest.raises(kind, match=message):
            call()
