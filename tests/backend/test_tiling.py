from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.backend.memory import bytes_on_tpu, padded_rows, tiling_for
from jaxreplay.core.allocation import require_room


@pytest.mark.parametrize(
    ("width", "dtype", "pieces", "piece"),
    [(7056, "uint8", 1, 7168), (17, "uint32", 9, 2), (100, "uint32", 25, 4), (1, "uint8", 1, 4)],
)
def test_pieces(width, dtype, pieces, piece):
    assert tiling_for(width, dtype) == (width, pieces, piece)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_padding_adds_at_most_15_percent_to_a_leaf_of_24_elements_or_more(dtype):
    widest = max(tiling_for(width, dtype).padded_width / width for width in range(24, 3000))
    assert widest * max(padded_rows(rows) / rows for rows in range(1, 40_000)) <= 1.15


def test_a_tpu_pads_to_whole_tiles():
    assert bytes_on_tpu((1000, 9), np.int32) == 1024 * 16 * 4
    assert bytes_on_tpu((1000, 4), np.uint8) == 1024 * 4
    assert bytes_on_tpu((1000, 256), np.uint8) == 1024 * 256


def device(platform, limit):
    return SimpleNamespace(platform=platform, memory_stats=lambda: {"bytes_limit": limit})


def test_the_refusal_allows_for_a_tpus_padding():
    one_env = jax.eval_shape(lambda: rp.Buffer(4).init(0.0))
    size = rp.Buffer(4 * 1000, 1000).nbytes(0.0)
    require_room(one_env, 1000, device("gpu", size))
    with pytest.raises(ValueError, match="but the device has"):
        require_room(one_env, 1000, device("tpu", size))


def test_only_a_tpu_must_address_each_piece():
    one_env = jax.eval_shape(lambda: rp.Buffer(2**20).init(np.zeros(400, np.uint8)))
    require_room(one_env, 32, device("gpu", 2**40))
    with pytest.raises(ValueError, match="int32 indices"):
        require_room(one_env, 32, device("tpu", 2**40))
