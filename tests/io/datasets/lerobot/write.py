"""Writes a small dataset with LeRobot's own writer, and saves what its own loader gives for it.

Run it offline, in an environment that has `lerobot` and need not have jaxreplay:

    HF_HUB_OFFLINE=1 python tests/io/datasets/lerobot/write.py

It makes a zip file beside itself, named for LeRobot's release. Release 0.3.3 writes version 2.1 of
the format, and 0.4.4 and 0.7.1 write version 3.
"""

import importlib.metadata
import shutil
import tempfile
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

RELEASE = importlib.metadata.version("lerobot")
LENGTHS = (5, 2, 7, 3)
CAMERAS = {
    "observation.images.top": ("video", (64, 80, 3)),
    "observation.images.wrist": ("video", (64, 64, 3)),
    "observation.images.still": ("image", (8, 12, 3)),
}
NUMBERS = {
    "observation.state": ("float32", (3,)),
    "observation.touch": ("float32", (2, 2)),
    "action": ("float32", (2,)),
    "next.reward": ("float32", (1,)),
    "next.done": ("bool", (1,)),
    "next.success": ("bool", (1,)),
}


def picture(shape, number):
    """A bar that moves, on a colour that changes, so that no two frames are alike."""
    pixels = np.full(shape, [14 * number, 255 - 14 * number, 90], np.uint8)
    pixels[:, number * shape[1] // 20 :][:, : shape[1] // 4] = 250
    return pixels


def write(root):
    features = {
        name: {"dtype": dtype, "shape": shape, "names": None}
        for name, (dtype, shape) in (CAMERAS | NUMBERS).items()
    }
    for name in CAMERAS:
        features[name]["names"] = ["height", "width", "channels"]
    dataset = LeRobotDataset.create("local/walks", 30, root=root, features=features)
    if hasattr(dataset.meta, "update_chunk_settings"):  # Several files, with several episodes.
        dataset.meta.update_chunk_settings(
            data_files_size_in_mb=0.004, video_files_size_in_mb=0.0025
        )
    rng, number = np.random.default_rng(0), 0
    for episode, length in enumerate(LENGTHS):
        for step in range(length):
            frame = {name: picture(shape, number) for name, (_, shape) in CAMERAS.items()}
            frame |= {name: rng.random(shape, np.float32) for name, (_, shape) in NUMBERS.items()}
            # The third episode is done in its last two frames, as Push-T's are.
            done = step >= {0: 4, 2: 5}.get(episode, length)
            frame["next.done"] = frame["next.success"] = np.array([done])
            task = f"task {episode % 2}"
            if RELEASE.startswith("0.3"):
                dataset.add_frame(frame, task)
            else:
                dataset.add_frame(frame | {"task": task})
            number += 1
        dataset.save_episode()
    if hasattr(dataset, "finalize"):
        dataset.finalize()


def loaded(root):
    dataset = LeRobotDataset("local/walks", root=root, video_backend="pyav")
    rows = [dataset[i] for i in range(len(dataset))]
    names = (*CAMERAS, *NUMBERS, "episode_index", "task_index")
    table = {name: np.stack([row[name].numpy() for row in rows]) for name in names}
    for name in CAMERAS:
        pixels = np.moveaxis(table[name], 1, -1)
        table[name] = pixels if pixels.dtype == np.uint8 else np.uint8(np.round(255 * pixels))
    return table


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(root := Path(folder, "walks"))
        np.savez_compressed(Path(folder, "loaded.npz"), **loaded(root))
        shutil.rmtree(root / "images", ignore_errors=True)  # what the writer left over
        shutil.make_archive(str(Path(__file__).with_name(RELEASE)), "zip", folder)
