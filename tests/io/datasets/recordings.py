"""LeRobot datasets with the faults of real ones. The picture of row `k` is a grey that says `k`."""

import json
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.packages import optional

av = optional("av")

FPS, GREY_STEP = 10, 8
CAMERA = "observation.images.top"


def said(pictures):
    """The `k` of each picture."""
    return np.rint(np.asarray(pictures).mean((-3, -2, -1)) / GREY_STEP - 1).astype(int).tolist()


def grey(k, side=32):
    return np.full((side, side, 3), GREY_STEP * (k + 1), np.uint8)


def write_video(path, greys, times=None, side=32, options=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", FPS, options or {"g": "2", "bf": "0"})
        stream.codec_context.height = stream.codec_context.width = side
        stream.codec_context.time_base = Fraction(1, 1000)
        for place, k in enumerate(greys):
            frame = av.VideoFrame.from_ndarray(grey(k, side), "rgb24")
            frame.pts = round(1000 * (place / FPS if times is None else times[place]))
            for packet in stream.encode(frame):
                packet.duration = 1000 // FPS
                container.mux(packet)
        for packet in stream.encode():
            packet.duration = 1000 // FPS
            container.mux(packet)


def encoded(array, pixels, codec="png"):
    """A picture as an image feature's cell."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width, encoder.pix_fmt = *array.shape[:2], pixels
    (packet,) = encoder.encode(av.VideoFrame.from_ndarray(array, pixels)) + encoder.encode()
    return {"bytes": bytes(packet), "path": None}


class Recording:
    """A dataset whose parts a test can change before it calls `write`.

    Version 2 has files for each episode. Version 3 has one of each kind.
    """

    def __init__(self, folder, lengths=(3, 3), version=2, tasks=("a", "b"), first_grey=0):
        self.folder, self.version, self.tasks = folder, version, tasks
        self.features = {CAMERA: {"dtype": "video"}}
        episode, rows = np.repeat(range(len(lengths)), lengths), np.arange(sum(lengths))
        starts = np.cumsum(lengths) - lengths
        self.columns = {"observation.state": rows, "action": rows, "episode_index": episode}
        self.columns |= {"timestamp": (rows - starts[episode]) / FPS}
        self.columns |= {"task_index": episode % len(tasks)}
        self.episodes = [{"episode_index": i, "length": x} for i, x in enumerate(lengths)]
        self.clips = [(a / FPS, (a + x) / FPS) for a, x in zip(starts, lengths, strict=True)]
        self._files = [rows] if version == 3 else np.split(rows, starts[1:])
        self.videos = [first_grey + x for x in self._files]

    def video(self, number=0, camera=CAMERA):
        return self.folder / f"videos/{camera}/{number}.mp4"

    def data(self, number=0):
        return self.folder / f"data/chunk-000/{number}.parquet"

    def write(self):
        self.data().parent.mkdir(parents=True)
        table = pa.table({name: list(x) for name, x in self.columns.items()})
        cameras = [name for name, x in self.features.items() if x["dtype"] == "video"]
        for number, rows in enumerate(self._files):
            pq.write_table(table.take(rows), self.data(number), row_group_size=2)
            for camera in cameras:
                write_video(self.video(number, camera), self.videos[number])
        self._write_metadata(cameras)
        return self.folder

    def _write_metadata(self, cameras):
        (meta := self.folder / "meta").mkdir()
        field = "{file_index}" if self.version == 3 else "{episode_index}"
        info = {"codebase_version": f"v{self.version}.0", "fps": FPS, "chunks_size": 1000}
        info |= {"data_path": f"data/chunk-000/{field}.parquet"}
        info |= {"video_path": f"videos/{{video_key}}/{field}.mp4"}
        info |= {"total_frames": sum(x["length"] for x in self.episodes)}
        features = {name: {"dtype": "float32"} for name in self.columns} | self.features
        (meta / "info.json").write_text(json.dumps(info | {"features": features}))
        tasks = [{"task_index": i, "task": x} for i, x in enumerate(self.tasks)]
        if self.version == 2:
            (meta / "episodes.jsonl").write_text("\n".join(map(json.dumps, self.episodes)))
            (meta / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
            return
        entries = []
        for entry, (start, stop) in zip(self.episodes, self.clips, strict=True):
            file = {"chunk_index": 0, "file_index": 0}
            clip = file | {"from_timestamp": start, "to_timestamp": stop}
            videos = {f"videos/{name}/{key}": x for name in cameras for key, x in clip.items()}
            entries.append(entry | videos | {f"data/{key}": x for key, x in file.items()})
        (meta / "episodes/chunk-000").mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(entries), meta / "episodes/chunk-000/0.parquet")
        pq.write_table(pa.Table.from_pylist(tasks), meta / "tasks.parquet")
