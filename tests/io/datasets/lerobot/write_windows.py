"""Writes a dataset with depth cameras with LeRobot's own writer, and saves its loader's windows.

Run it as `write.py` is run, with LeRobot 0.7 or later. It makes `windows.zip` beside itself.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from write import picture

FPS, LENGTHS = 30, (5, 7, 5)
COLOUR = {"observation.images.top": "video", "observation.images.still": "image"}
DEPTH = {
    "observation.depth.video": ("video", np.uint16),
    "observation.depth.millimetres": ("image", np.uint16),
    "observation.depth.metres": ("image", np.float32),
}
HISTORY, CHUNK = (-2, -1, 0), range(4)


def depths(dtype, number):
    """A slope that moves away, with a hole."""
    millimetres = 400 + 150 * number + 40 * np.indices((64, 80, 1))[1]
    millimetres[:8, :8] = 0
    return dtype(millimetres if dtype is np.uint16 else millimetres / 1000)


def write(root):
    axes = {"names": ["height", "width", "channels"]}
    features = {name: axes | {"dtype": x, "shape": (64, 80, 3)} for name, x in COLOUR.items()}
    for name, (kind, _) in DEPTH.items():
        features[name] = axes | {"dtype": kind, "shape": (64, 80, 1)}
        features[name]["info"] = {"is_depth_map": True}
    vectors = ("observation.state", "action")
    features |= {name: {"dtype": "float32", "shape": (2,), "names": None} for name in vectors}
    dataset = LeRobotDataset.create("local/depth", FPS, root=root, features=features)
    rng, number = np.random.default_rng(0), 0
    for length in LENGTHS:
        for _ in range(length):
            frame = {name: picture((64, 80, 3), number) for name in COLOUR}
            frame |= {name: depths(dtype, number) for name, (_, dtype) in DEPTH.items()}
            frame |= {name: rng.random(2, np.float32) for name in vectors}
            dataset.add_frame(frame | {"task": "look"})
            number += 1
        dataset.save_episode()
    dataset.finalize()


def windows(root):
    offsets = dict.fromkeys((*COLOUR, *DEPTH, "observation.state"), HISTORY) | {"action": CHUNK}
    seconds = {name: [k / FPS for k in x] for name, x in offsets.items()}
    dataset = LeRobotDataset("local/depth", root=root, delta_timestamps=seconds)
    rows = [dataset[i] for i in range(len(dataset))]
    names = (*offsets, *(f"{name}_is_pad" for name in offsets))
    table = {name: np.stack([row[name].numpy() for row in rows]) for name in names}
    table |= {name: np.moveaxis(table[name], 2, -1) for name in (*COLOUR, *DEPTH)}
    return table | {name: np.uint8(np.round(255 * table[name])) for name in COLOUR}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(root := Path(folder, "walks"))
        np.savez_compressed(Path(folder, "loaded.npz"), **windows(root))
        shutil.rmtree(root / "images", ignore_errors=True)  # what the writer left over
        shutil.make_archive(str(Path(__file__).with_name("windows")), "zip", folder)
