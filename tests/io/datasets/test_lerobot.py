"""Datasets from LeRobot's own writer read back as its own loader gives them.

The scripts in `lerobot/` make the zip files.
"""

import json
import shutil
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.io import streams
from tests.io.datasets.reading import advice, read
from tests.io.scene import assert_same
from tests.packages import optional

av = optional("av")

pytestmark = pytest.mark.filterwarnings("error:load_dataset")

TOP, WRIST, STILL = (f"observation.images.{x}" for x in ("top", "wrist", "still"))
LAST_ROWS = [4, 6, 13, 16]


@pytest.fixture(params=["0.3.3", "0.4.4", "0.7.1"])
def folder(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("lerobot") / f"{request.param}.zip", tmp_path)
    return tmp_path / "walks"


@pytest.fixture
def expected(folder):
    return dict(np.load(folder.with_name("loaded.npz")))


def on_each_picture(monkeypatch, call):
    """Calls `call` whenever PyAV converts a decoded frame to a picture."""
    reformat = av.video.reformatter.VideoReformatter().reformat
    spy = types.SimpleNamespace(reformat=lambda x, **options: call() or reformat(x, **options))
    monkeypatch.setattr(av.video.reformatter, "VideoReformatter", lambda: spy)


@pytest.fixture
def no_decoding(monkeypatch):
    on_each_picture(monkeypatch, lambda: pytest.fail("It decoded."))


def edit_info(folder, change):
    info = json.loads((folder / "meta/info.json").read_text())
    change(info)
    (folder / "meta/info.json").write_text(json.dumps(info))


@pytest.mark.thorough
def test_every_frame_is_that_of_lerobots_loader(folder, expected, capsys):
    episodes = list(rp.export_episodes(*rp.load_dataset(folder, progress=True)))
    assert "Loading: 100%" in capsys.readouterr().err
    assert [len(x.reward) for x in episodes] == np.bincount(expected["episode_index"]).tolist()
    steps = streams.concatenated(episodes)
    obs = {name: x for name, x in expected.items() if name.startswith("observation.")}
    assert_same((steps.obs, steps.next_obs), (obs, None))
    source = rp.LeRobot(folder)
    assert_same(source.decode(read(source, decode=False).obs), obs)
    assert (source.tasks, source.fps) == (("task 0", "task 1"), 30)
    assert_same((steps.action, steps.reward), (expected["action"], expected["next.reward"]))
    assert_same(steps.extras, {"task_index": np.int32(expected["task_index"])})
    assert np.flatnonzero(steps.terminated).tolist() == [4, 13]
    assert np.flatnonzero(steps.truncated).tolist() == [6, 16]
    assert_same(steps.env_discount, np.float32(~expected["next.done"]))


@pytest.mark.parametrize("decode", [True, False])
def test_windows_and_depths_are_those_of_lerobots_loader(tmp_path, decode):
    shutil.unpack_archive(Path(__file__).with_name("lerobot") / "windows.zip", tmp_path)
    source = rp.LeRobot(tmp_path / "walks")
    view = rp.Window({"obs": [-2, -1, 0], "action": range(4)})
    buffer, state = rp.load_dataset(source, decode=decode, view=view)
    batch = buffer.read(state, rp.Index(0, np.arange(17)))
    data, is_pad = (batch if decode else source.decode(batch)).data, batch.is_pad
    found = data["obs"] | {"action": data["action"], "action_is_pad": is_pad["action"]}
    found |= {f"{name}_is_pad": x for name, x in is_pad["obs"].items()}
    expected, video = dict(np.load(tmp_path / "loaded.npz")), "observation.depth.video"
    # LeRobot rounds to whole millimetres after arithmetic in float32.
    np.testing.assert_allclose(found.pop(video), expected.pop(video), rtol=0, atol=1)
    assert_same(jax.device_get(found), expected)


@pytest.mark.parametrize("chunk", [1, 3])
def test_each_frame_is_decoded_once_in_chunks_of_any_size(
    folder, expected, monkeypatch, shrink, chunk
):
    shrink(chunk_steps=chunk)
    decoded = []
    on_each_picture(monkeypatch, lambda: decoded.append(1))
    assert_same(read(folder, ignore=[WRIST, STILL]).obs[TOP], expected[TOP])
    assert len(decoded) == 17


def test_pictures_reach_a_cpu_device_without_a_copy(folder, monkeypatch, shrink):
    shrink(chunk_steps=2, large_array_bytes=1000)
    device_put, is_shared = jax.device_put, []

    def spy(x, *args, **options):
        result = device_put(x, *args, **options)
        if getattr(x, "shape", ()) == (2, 1, 64, 80, 3):
            is_shared.append(result.unsafe_buffer_pointer() == x.ctypes.data)
        return result

    monkeypatch.setattr(jax, "device_put", spy)
    with jax.default_device(jax.devices("cpu")[0]):
        rp.load_dataset(folder, columns={"obs": [TOP]})
    assert is_shared[:2] == [True, True]


def test_image_size_resizes_videos_and_images(folder, expected):
    obs = read(folder, image_size=(4, 4)).obs
    for name in (TOP, WRIST, STILL):
        height, width = expected[name].shape[1:3]
        means = expected[name].reshape(17, 4, height // 4, 4, width // 4, 3).mean((2, 4))
        assert obs[name].shape == means.shape
        assert np.abs(obs[name] - means).mean() < 12


def test_roles_and_ends_can_be_chosen(folder, expected, no_decoding):
    state = {"obs": "observation.state"}
    steps = read(folder, columns=state | {"terminated": None}, ignore=["task_index"])
    assert (np.flatnonzero(steps.truncated).tolist(), steps.terminated.any()) == (LAST_ROWS, False)
    assert (steps.extras, steps.env_discount) == (None, None)
    steps = read(folder, columns=state, extras=["next.success"])
    assert_same(steps.obs, expected["observation.state"])
    assert sorted(steps.extras) == ["next.success", "task_index"]


def test_a_dataset_that_cannot_fit_is_refused_before_decoding(folder, no_decoding):
    with pytest.raises(ValueError, match=r"17 rows .* would need 1\.7 TB, .* decode=False"):
        rp.load_dataset(folder, image_size=(100_000, 105_000))
    with pytest.raises(ValueError, match=r"steps need .* \(.* TB\)"):
        rp.load_dataset(folder, capacity=10**8)


def test_a_missing_video_is_named_before_decoding(folder, no_decoding):
    (video := max(folder.glob(f"videos/**/{WRIST}/**/*.mp4"))).unlink()
    with pytest.raises(ValueError, match=rf"{video.name}', episode . cannot be read: .* missing"):
        rp.load_dataset(folder)


def test_a_video_that_lacks_frames_is_named(folder):
    videos = sorted(folder.glob(f"videos/**/{TOP}/**/*.mp4"), key=lambda x: x.stat().st_size)
    shutil.copy(videos[0], videos[-1])
    with pytest.raises(ValueError, match=r"has \d rows, but \d frames in"):
        read(folder)


def test_cameras_that_change_size_need_an_image_size(folder):
    top, wrist = (max(folder.glob(f"videos/**/{x}/**/*.mp4")) for x in (TOP, WRIST))
    shutil.copy(wrist, top)
    with pytest.raises(ValueError, match=r"\[64, 64, 3\], but another is .*image_size="):
        rp.load_dataset(folder)
    assert read(folder, image_size=(8, 8)).obs[TOP].shape == (17, 8, 8, 3)


def test_a_depth_map_that_is_stored_as_colours_must_be_ignored(folder, expected):
    edit_info(folder, lambda x: x["features"][TOP]["info"].update(is_depth_map=True))
    with pytest.raises(ValueError, match="is a depth map") as error:
        read(folder)
    assert_same(read(folder, **advice(error.value)[0]).obs[WRIST], expected[WRIST])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codebase_version": "v1.6"}, "is of version v1.6"),
        ({"total_frames": 20}, "counts 20 frames, but the 4 episodes that meta/ lists have 17"),
        ({"video_path": "../{video_key}.mp4"}, "lies outside the dataset's folder"),
        ({"video_path": "{unknown}.mp4"}, "metadata is damaged"),
        ({"fps": 0}, "metadata is damaged"),
        ({"features": None}, "metadata is damaged"),
    ],
)
def test_bad_metadata(folder, change, message):
    edit_info(folder, lambda info: info.update(change))
    with pytest.raises(ValueError, match=message):
        rp.load_dataset(folder)
