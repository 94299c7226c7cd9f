"""A row of a LeRobot dataset gets its own picture, or an error says what disagrees."""

import json
import math
import shutil

import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.io.datasets.lerobot.decoders import Decoder
from tests.io.datasets import recordings
from tests.io.datasets.reading import advice, read
from tests.io.datasets.recordings import CAMERA, Recording, encoded, said, write_video
from tests.io.scene import assert_same

av = recordings.av

each_version = pytest.mark.parametrize("version", [2, 3])
CLOCK = [0, 0.1, 0.26, 0.31, 0.4, 0.5]


@pytest.fixture(params=["decoded first", "decoded later"])
def observations(request):
    """Reads a dataset's `obs` with its pictures, in either way."""

    def read_observations(folder, image_size=None, **arguments):
        source, decode = rp.LeRobot(folder, image_size), request.param == "decoded first"
        obs = read(source, decode=decode, **arguments).obs
        return obs if decode else source.decode(obs)

    return read_observations


@each_version
@pytest.mark.parametrize("timestamps", [CLOCK, [0] * 6, np.arange(6) / 7, 50 + np.arange(6) / 10])
def test_with_a_picture_for_each_row_the_timestamps_do_not_matter(
    tmp_path, observations, version, timestamps
):
    recording = Recording(tmp_path, (6, 2), version)
    recording.columns["timestamp"][:6] = timestamps
    assert said(observations(recording.write())[CAMERA]) == list(range(8))


@each_version
@pytest.mark.parametrize("timestamps", [None, [0, None, 0.2] * 2, ["noon"] * 6])
def test_nor_need_there_be_any(tmp_path, observations, version, timestamps):
    recording = Recording(tmp_path, version=version)
    del recording.columns["timestamp"]
    recording.columns |= {"timestamp": timestamps} if timestamps else {}
    assert said(observations(recording.write())[CAMERA]) == list(range(6))


@pytest.mark.parametrize(
    "times", [CLOCK, [0, 0.05, 0.1, 0.3, 0.4, 0.5], np.arange(6) / 5, np.arange(6) / 30]
)
def test_nor_does_the_rate_of_the_video(tmp_path, observations, times):
    recording = Recording(tmp_path, (6,))
    recording.write()
    write_video(recording.video(), range(6), times)
    assert said(observations(tmp_path)[CAMERA]) == list(range(6))


@each_version
@pytest.mark.parametrize("kept", [[0, 1, 2], [2, 3, 4], [0, 2, 5]])
def test_with_more_pictures_than_rows_the_timestamps_choose(tmp_path, observations, version, kept):
    recording = Recording(tmp_path, (3,), version)
    recording.videos, recording.clips = [range(6)], [(0, 0.6)]
    recording.columns["timestamp"] = np.float32(kept) / 10
    assert said(observations(recording.write())[CAMERA]) == kept


def test_a_camera_may_run_faster_than_the_rows(tmp_path, observations):
    recording = Recording(tmp_path, (3,))
    recording.write()
    write_video(recording.video(), range(15), np.arange(15) / 50)
    assert said(observations(tmp_path)[CAMERA]) == [0, 5, 10]


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize(
    ("timestamps", "message"),
    [
        (CLOCK[:3], r"3 rows and 6 frames .* row 2, 0.260 s, is not that of a frame"),
        ([0, 0.1, 0.1], r"row 2, 0.100 s, is not that of a frame of its own"),
        ([0, 0.1, 0.6], r"row 2, 0.600 s"),
        ([0, 0.2, 0.1], "its timestamps go back from 0.200 to 0.100 s"),
        ([0, math.nan, 0.2], "row 1, nan s"),
        ([None] * 3, "row 0, nan s"),
    ],
)
def test_timestamps_that_choose_no_frame_refuse_the_load(tmp_path, decode, timestamps, message):
    recording = Recording(tmp_path, (3,))
    recording.videos, recording.columns["timestamp"] = [range(6)], timestamps
    with pytest.raises(
        ValueError, match=rf"0.mp4', episode 0 cannot be read: .*{message}"
    ) as error:
        read(recording.write(), decode=decode)
    assert list(read(tmp_path, **advice(error.value)[0]).obs) == ["observation.state"]


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize(
    ("clips", "message"),
    [
        ([(0, 0.3), (0, 0.3)], "0.000 to 0.300 s of the video, and also gives episode 0 0.000 to"),
        ([(0, 0.3), (0.2, 0.5)], "0.200 to 0.500 s of the video, and also gives episode 0"),
        ([(0, 0.3), (0.3, 0.5)], "which is 2 frames at 10 fps, but says that it has 3 rows"),
    ],
)
def test_clips_that_cannot_be_an_episodes_own_refuse_the_load(tmp_path, decode, clips, message):
    recording = Recording(tmp_path, version=3)
    recording.clips = clips
    with pytest.raises(ValueError, match=f"episode 1 cannot be read: .*{message}"):
        read(recording.write(), decode=decode, episodes=frozenset([1]))


@pytest.mark.parametrize("episode", [0, 1])
@pytest.mark.parametrize(
    ("greys", "start", "message"),
    [
        ([0, 2, 3, 4, 5], 0, "short, with 5 frames. Its last episode, 1, has 3 rows"),
        ([0, 1, 1, 2, 3, 4, 5], 0, "long, with 7 frames, of which .* only the first 6"),
        (range(6), 0.2, "begins late, with 6 frames. Its first episode, 0, has 3 rows, but 1"),
    ],
)
def test_a_shared_video_whose_frames_may_have_shifted_serves_no_episode(
    tmp_path, observations, episode, greys, start, message
):
    (recording := Recording(tmp_path, version=3)).write()
    write_video(recording.video(), greys, start + np.arange(len(greys)) / 10)
    with pytest.raises(ValueError, match=message):
        observations(tmp_path, episodes=frozenset([episode]))


@pytest.mark.parametrize(
    ("greys", "second"), [([0, 1, 2, 9, 3, 4, 5, 9], (0.4, 0.7)), (range(9), (0.3, 0.6))]
)
def test_a_shared_video_may_have_final_frames_or_unlisted_episodes(tmp_path, greys, second):
    recording = Recording(tmp_path, version=3)
    recording.videos, recording.clips[1] = [greys], second
    assert said(read(recording.write()).obs[CAMERA]) == list(range(6))


@pytest.mark.parametrize(("short", "greys"), [(0, [0, 2, 3, 4, 5]), (1, [0, 1, 2, 3, 5])])
def test_a_clip_that_is_declared_short_spoils_no_other(tmp_path, observations, short, greys):
    recording, cut = Recording(tmp_path, version=3), 0.2 + short / 10
    recording.videos, recording.clips = [greys], [(0, cut), (cut, 0.5)]
    obs = observations(recording.write(), episodes=frozenset([1 - short]))
    assert said(obs[CAMERA]) == obs["observation.state"].tolist()


def test_a_videos_tags_need_not_be_utf8(tmp_path):
    (recording := Recording(tmp_path, (2,))).write()
    video = recording.video()
    video.write_bytes(video.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert said(read(tmp_path).obs[CAMERA]) == [0, 1]


def test_only_the_chosen_episodes_files_need_exist(tmp_path, observations):
    recording = Recording(tmp_path, (3, 2, 1))
    recording.write()
    recording.data(0).unlink(), recording.video(0).unlink()
    recording.data(7).write_text("A file that meta/ does not list is not read.")
    with pytest.raises(
        ValueError, match=r"episode 0 is in .*0.parquet', which is missing.*episodes="
    ):
        observations(tmp_path)
    assert said(observations(tmp_path, episodes=frozenset([2, 1]))[CAMERA]) == [3, 4, 5]


def test_episodes_go_by_their_own_numbers(tmp_path, observations):
    recording = Recording(tmp_path, (2, 1, 2), version=3)
    recording.columns["episode_index"] = [4, 4, 7, 9, 9]
    recording.episodes = [
        x | {"episode_index": [4, 7, 9][i]} for i, x in enumerate(recording.episodes)
    ]
    obs = observations(recording.write(), episodes=frozenset([4, 9]))
    assert said(obs[CAMERA]) == obs["observation.state"].tolist() == [0, 1, 3, 4]


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        (
            "episode_index",
            [0, 0, 1, 1, 1, 1],
            "2 rows have the 'episode_index' 0, but meta/ .* has 3",
        ),
        ("episode_index", [0, 0, 1, 0, 1, 1], "in 2 separate runs"),
        ("task_index", [0, 0, 0, 2, 2, 2], "'task_index' 2, which is not among the 2 tasks"),
        ("episode_index", [0, None, 0, 1, 1, 1], "'episode_index' must have a number in every row"),
    ],
)
def test_rows_that_contradict_the_metadata(tmp_path, column, values, message):
    recording = Recording(tmp_path, version=3)
    recording.columns[column] = values
    with pytest.raises(ValueError, match=message):
        read(recording.write())


@each_version
def test_nothing_is_asked_of_an_ignored_feature(tmp_path, version):
    recording = Recording(tmp_path, version=version)
    recording.features |= {"observation.gone": {"dtype": "float32"}, "still": {"dtype": "image"}}
    del recording.columns["timestamp"]
    shutil.rmtree(recording.write() / "videos")
    next(tmp_path.glob("meta/tasks.*")).unlink()
    ignore = [CAMERA, "still", "task_index"]
    with pytest.raises(ValueError, match=r"declares 'observation.gone', but the Parquet") as error:
        read(tmp_path, ignore=ignore)
    steps = read(tmp_path, ignore=ignore + advice(error.value)[0]["ignore"])
    assert (list(steps.obs), steps.action.tolist()) == (["observation.state"], list(range(6)))


def test_many_small_files_are_read_in_order(tmp_path):
    recording = Recording(tmp_path, (1, 2) * 40)
    recording.features = {}
    steps = read(recording.write())
    assert (steps.action.tolist(), steps.truncated.sum()) == (list(range(120)), 80)


def test_several_datasets_share_one_table_of_tasks(tmp_path, observations):
    folders = [
        Recording(tmp_path / "0", tasks=("pick", "place")).write(),
        Recording(tmp_path / "1", version=3, tasks=("place", "push"), first_grey=6).write(),
        Recording(tmp_path / "2", tasks=("pick", "place"), first_grey=12).write(),
    ]
    source = rp.LeRobot(folders)
    assert (source.tasks, source.fps) == (("pick", "place", "push"), 10)
    for given in (source, folders):
        assert read(given).extras["task_index"][::3].tolist() == [0, 1, 1, 2, 0, 1]
    assert said(observations(folders)[CAMERA]) == list(range(18))
    assert said(observations(folders, episodes=frozenset([1, 4]))[CAMERA]) == [3, 4, 5, 12, 13, 14]

    info = json.loads((path := folders[2] / "meta/info.json").read_text())
    path.write_text(json.dumps(info | {"fps": 20}))
    with pytest.raises(ValueError, match=r"no common fps. Theirs are \[10, 10, 20\]"):
        _ = rp.LeRobot(folders).fps


@pytest.mark.parametrize("order", [1, -1])
def test_datasets_with_other_cameras_say_which_to_ignore(tmp_path, order):
    one, two = Recording(tmp_path / "one"), Recording(tmp_path / "two")
    two.features["wrist"] = {"dtype": "video"}
    source = rp.LeRobot([one.write(), two.write()][::order])
    where = ("these steps", "the first episode")[::order][0]
    with pytest.raises(ValueError, match=rf"obs\['wrist'\] is in {where}, but .* ignore="):
        rp.load_dataset(source, decode=False)


def test_no_label_and_no_undeclared_column_is_observed(tmp_path):
    recording = Recording(tmp_path, (3,))
    recording.features, rows = {}, recording.columns.pop("observation.state")
    names = "state", "actions", "actions.arm", "reward", "observation.stale"
    recording.columns |= dict.fromkeys(names, rows) | {"done": rows == 2}
    info = json.loads((path := recording.write() / "meta/info.json").read_text())
    del info["features"]["observation.stale"]
    path.write_text(json.dumps(info))
    assert list(read(tmp_path, columns={"reward": None}).obs) == ["state"]


@each_version
def test_features_named_as_openpi_names_them(tmp_path, observations, version):
    recording = Recording(tmp_path, version=version)
    columns = recording.columns
    columns["state"], columns["actions"] = columns.pop("observation.state"), -columns.pop("action")
    columns["image"] = [encoded(recordings.grey(k), "rgb24") for k in range(6)]
    columns["note"] = ["fine"] * 6
    recording.features = {"image": {"dtype": "image"}, "note": {"dtype": "string"}}
    obs = observations(recording.write())
    assert (sorted(obs), said(obs["image"])) == (["image", "state"], list(range(6)))
    assert read(tmp_path).action.tolist() == [0, -1, -2, -3, -4, -5]


@pytest.mark.parametrize("info", [{}, {"is_depth_map": True, "depth_unit": "mm"}])
def test_a_depth_camera_of_16_bit_pngs(tmp_path, observations, info):
    recording = Recording(tmp_path, (3,))
    depths = np.uint16([1000, 1001, 1002])[:, None, None] * np.uint16(np.indices((6, 10))[1] > 2)
    recording.columns["depth"] = [encoded(x, "gray16be") for x in depths]
    recording.features = {"depth": {"dtype": "image", "info": info}}
    assert_same(observations(recording.write())["depth"], np.float32(depths[..., None]))
    resized = observations(tmp_path, image_size=(2, 2))["depth"]
    assert resized[..., 0].tolist() == [[[0, x]] * 2 for x in (1000, 1001, 1002)]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ({"bytes": None, "path": "x.png"}, "frame 1 of episode 0 is not a whole PNG"),
        ({"bytes": b"\x89PNG cut", "path": None}, "frame 1 of episode 0 is not a whole PNG"),
        ((np.zeros((32, 32, 3), np.uint16), "rgb48be"), "would lose precision"),
        ((recordings.grey(0, 8), "rgb24"), r"uint8\[8, 8, 3\], but another is uint8\[32, 32, 3\]"),
    ],
)
def test_bad_images(tmp_path, observations, cell, message):
    recording, good = Recording(tmp_path, (2,)), encoded(recordings.grey(0), "rgb24")
    recording.columns["image"] = [good, cell if isinstance(cell, dict) else encoded(*cell)]
    recording.features = {"image": {"dtype": "image"}}
    with pytest.raises(ValueError, match=message):
        observations(recording.write())


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize(("space", "red", "blue"), [(1, 0.2126, 0.0722), (5, 0.299, 0.114)])
def test_a_videos_colour_space_and_range_are_heeded(
    tmp_path, observations, space, red, blue, is_full_range
):
    colour = np.array([30, 200, 60])
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = (colour[[2, 0]] - luma) / 2 / [1 - blue, 1 - red]
    if not is_full_range:
        luma, chroma = 16 + luma * 219 / 255, chroma * 224 / 255
    planes = np.repeat(np.rint([luma, *(128 + chroma)]), [32, 8, 8])[:, None] * np.ones(32)
    recording = Recording(tmp_path, (1,))
    recording.write()
    with av.open(str(recording.video()), "w") as container:
        stream = container.add_stream("libx264", 10, {"qp": "1"})
        codec = stream.codec_context
        codec.height, codec.width = 32, 32
        codec.colorspace, codec.color_range = space, 1 + is_full_range
        frame = av.VideoFrame.from_ndarray(np.uint8(planes), "yuv420p")
        frame.colorspace, frame.color_range = codec.colorspace, codec.color_range
        container.mux(stream.encode(frame) + stream.encode())
    for size in (None, (8, 8)):
        assert np.abs(observations(tmp_path, size)[CAMERA] - colour).max() <= 3


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_read_may_begin_at_any_frame_of_a_video(tmp_path, codec):
    with av.open(str(path := tmp_path / "x.mp4"), "w") as container:
        stream = container.add_stream(codec, 30, {"g": "10", "bf": "3"})
        stream.codec_context.height = stream.codec_context.width = 64
        for t in range(64):
            frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), 2 * t, np.uint8), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    with av.open(str(path)) as container:
        frames = [x.to_ndarray() for x in container.decode(video=0)]
    decoder = Decoder(path, uses_all_cores=False)
    for row in (*reversed(range(64)), *np.random.default_rng(0).integers(0, 64, 99)):
        assert_same(decoder.frame_at(row / 30, 0.01, 1 / 30).to_ndarray(), frames[row])
    decoder.close()


def test_a_last_row_with_no_done_keeps_its_reward_and_is_not_bootstrapped_from(tmp_path):
    recording = Recording(tmp_path, (3,))
    recording.features, recording.columns["next.reward"] = {}, [0.0, 0, 1]
    buffer, state = rp.load_dataset(recording.write(), view=rp.NStep(1))
    assert buffer.read_all(state).data.reward.tolist() == [[0, 0, 1]]
    assert buffer.read(state, rp.Index(0, np.arange(3))).valid.tolist() == [1, 1, 0]


def test_a_done_that_may_be_a_time_limit_is_asked_about(tmp_path):
    recording = Recording(tmp_path, (2, 3))
    recording.columns |= {"next.reward": [0.0] * 5, "next.done": np.bool_([0, 1, 0, 0, 1])}
    with pytest.raises(ValueError, match=r"'next.done' ends an episode of 3 steps.*time_limit="):
        read(recording.write())
    steps = read(tmp_path, time_limit=3)
    assert (steps.terminated.tolist(), steps.env_discount[-1]) == ([0, 1, 0, 0, 0], 1)
    assert read(tmp_path, time_limit=math.inf).terminated.tolist() == [0, 1, 0, 0, 1]
    assert not read(tmp_path, columns={"terminated": None}).terminated.any()
    assert read(tmp_path, episodes=frozenset([0])).terminated.tolist() == [0, 1]
