"""Converts PyAV's frames to arrays: colour to RGB, and depth to millimetres."""

import functools
from typing import Any

import numpy as np

from jaxreplay.io.datasets.lerobot.decoders import import_av
from jaxreplay.io.datasets.lerobot.metadata import lerobot_error

Size = tuple[int, int]
"""A height and a width."""
Form = tuple[tuple[int, ...], np.dtype]
"""A picture's shape and dtype."""

_DEPTH_BITS = 12
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
"""What LeRobot assumes of a depth video whose metadata does not say. Lengths are in metres."""
_FULL_RANGE = 2
_BT709, _BT601 = 1, 5


class Converter:
    """Converts one camera's frames. It keeps state, so each thread needs its own."""

    def __init__(self, label: str, name: str, feature: dict[str, Any], size: Size | None) -> None:
        self._label, self._name, self._size = label, name, size
        self._is_video = feature["dtype"] == "video"
        self._info = (feature.get("video_info") or {}) | (feature.get("info") or {})

    def form(self, frame: Any) -> Form:
        """Returns what `frame` would be converted to. Raises if that would lose its values."""
        size = self._size or (frame.height, frame.width)
        if self._is_depth(frame.format):
            return (*size, 1), np.dtype(np.float32)
        return (*size, 3), np.dtype(np.uint8)

    def __call__(self, frame: Any) -> np.ndarray:
        return self._depths(frame) if self._is_depth(frame.format) else self._colours(frame)

    def _is_depth(self, kind: Any) -> bool:
        bits, is_grey = kind.components[0].bits, kind.name.startswith("gray")
        if self._info.get("is_depth_map") or self._info.get("video.is_depth_map"):
            if bits == _DEPTH_BITS if self._is_video else is_grey:
                return True
            problem = "is a depth map, but LeRobot does not say what depths are meant by its"
        elif self._is_video or bits <= 8:
            return False
        elif is_grey:
            return True
        else:
            problem = "would lose precision as 8-bit colours, since it has"
        raise lerobot_error(
            self._label,
            f"{self._name!r} {problem} pixels of the format {kind.name}. Pass "
            f"ignore=[{self._name!r}].",
        )

    @functools.cached_property
    def _reformat(self) -> Any:
        """It is kept, since setting one up costs more than using it."""
        av, options = import_av(), dict[str, Any](format="rgb24")
        if self._size:
            options |= {"height": self._size[0], "width": self._size[1], "interpolation": "AREA"}
        if int(av.__version__.split(".")[0]) >= 17:  # These would start a thread for each core.
            options["threads"] = 1
        return functools.partial(av.video.reformatter.VideoReformatter().reformat, **options)

    def _colours(self, frame: Any) -> np.ndarray:
        tags = _colour_tags(frame) if frame.format.name.startswith("yuv") else {}
        return np.asarray(self._reformat(frame, **tags).to_ndarray())

    def _depths(self, frame: Any) -> np.ndarray:
        values = _first_plane(frame)
        if self._size:  # An average would invent depths at edges, and next to holes.
            rows, columns = map(_nearest_pixels, values.shape, self._size)
            values = values[rows[:, None], columns]
        if self._is_video:
            return self._millimetres_by_code.take(values[..., None], mode="clip")
        scale = 1000 if self._info.get("depth_unit") == "m" else 1
        return values[..., None].astype(np.float32) * scale

    @functools.cached_property
    def _millimetres_by_code(self) -> np.ndarray:
        """A depth video's codes are evenly spaced, in depth or in log(depth + shift)."""
        given = {key: self._info.get(f"video.{key}") for key in _DEPTH_DEFAULTS}
        near, far, shift, is_log = (
            _DEPTH_DEFAULTS[k] if x is None else x for k, x in given.items()
        )
        if is_log:
            metres = np.geomspace(near + shift, far + shift, 2**_DEPTH_BITS) - shift
        else:
            metres = np.linspace(near, far, 2**_DEPTH_BITS)
        return np.rint(1000 * metres).astype(np.float32)


def _colour_tags(frame: Any) -> dict[str, int]:
    """Returns the arguments with which any PyAV heeds a frame's colour space and range.

    Before version 17 it does so only if the target's differ. RGB has no use for a target's.
    """
    return {
        "src_colorspace": frame.colorspace,
        "dst_colorspace": _BT601 if frame.colorspace == _BT709 else _BT709,
        "src_color_range": frame.color_range,
        "dst_color_range": _FULL_RANGE,
    }


def _first_plane(frame: Any) -> np.ndarray:
    kind, plane = frame.format, frame.planes[0]
    order, bits = ">" if kind.is_big_endian else "<", kind.components[0].bits
    dtype = np.dtype(order + ("f4" if bits == 32 else "u2" if bits > 8 else "u1"))
    strides = plane.line_size, dtype.itemsize
    return np.ndarray((frame.height, frame.width), dtype, plane, strides=strides)


def _nearest_pixels(old: int, new: int) -> np.ndarray:
    return (2 * np.arange(new) + 1) * old // (2 * new)
