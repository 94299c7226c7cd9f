"""`Normalizer`, and a buffer's statistics of one field, against NumPy's in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.inspection import fields
from tests.helpers import filled

RNG = np.random.default_rng(0)


def assert_describes(normalizer, values, rtol=1e-5):
    values = np.asarray(values, float)
    assert normalizer.count == len(values)
    np.testing.assert_allclose(normalizer.mean, values.mean(0), 1e-7, rtol * values.std(0).max())
    np.testing.assert_allclose(normalizer.std, values.std(0), rtol)
    np.testing.assert_array_equal((normalizer.min, normalizer.max), (values.min(0), values.max(0)))


def scanned(normalizer, batches):
    return jax.lax.scan(lambda x, batch: (x.update(batch), None), normalizer, batches)[0]


@pytest.mark.parametrize("rows", [1, 100, 200_000])
def test_a_large_mean_costs_no_accuracy(rows):
    x = np.float32(RNG.normal([1e6, -3e4, 0], [1, 0.01, 1e-6], (200_000, 3)))
    normalizer = scanned(rp.Normalizer.init(x[0]), x.reshape(-1, rows, 3))
    assert_describes(normalizer, x, 1e-4)
    normal = np.float64(normalizer.normalize(x))
    np.testing.assert_allclose((normal.mean(0), normal.std(0)), [[0] * 3, [1] * 3], atol=1e-3)
    np.testing.assert_allclose(normalizer.denormalize(normal), x, 2e-7, 1e-11)


def test_single_values_still_count_after_a_billion():
    """Each moves the mean by less than float32 can tell, and the count not at all."""
    seen, new = np.float32([99, 101]), np.float32(RNG.normal(110, 5, 2_000_000))
    normalizer = rp.Normalizer.init(0.0).update(seen).replace(count=jnp.float32(1e9))
    normalizer = scanned(normalizer, new)
    values, weights = np.r_[seen, new].astype(float), np.r_[5e8, 5e8, np.ones(len(new))]
    mean = np.average(values, weights=weights)
    std = np.average((values - mean) ** 2, weights=weights) ** 0.5
    assert normalizer.count == 1_002_000_000 and mean > 100.01 and std > 1.1
    np.testing.assert_allclose((normalizer.mean, normalizer.std), (mean, std), 1e-6)


def test_masks_leading_axes_and_pytrees():
    x = {
        "a": np.float32(RNG.normal(size=(6, 4, 2))),
        "b": RNG.integers(256, size=(6, 4), dtype="u1"),
    }
    mask = RNG.random((6, 4)) < 0.5
    x["a"][~mask] = np.nan
    empty = rp.Normalizer.init({"a": x["a"][0, 0], "b": 0})
    assert empty.normalize({"a": [1, 2], "b": 3})["a"].tolist() == [1, 2]
    normalizer = empty.update(x, mask=False).update(x, mask).update(x, np.zeros(6))
    for name, values in x.items():
        part = {k: getattr(normalizer, k)[name] for k in ("mean", "std", "min", "max")}
        assert_describes(rp.Normalizer(normalizer.count, **part), values[mask])


def test_a_constant_element_is_only_shifted():
    normalizer = rp.Normalizer.init(0.0)
    for rows in 7, 1000, 3:
        normalizer = normalizer.update(np.full(rows, 0.1))
    assert normalizer.std == 0
    np.testing.assert_allclose(normalizer.normalize(np.array([0.1, 1.1])), [0, 1], atol=1e-6)


@pytest.mark.parametrize("values", [[0.3, np.nextafter(np.float32(0.3), 1)], [0, 1e-17]])
def test_rounding_errors_are_not_scaled_up(values):
    normalizer = rp.Normalizer.init(0.0).update(np.float32(values * 50))
    assert abs(normalizer.normalize(values[0] + 0.001) - 0.001) < 1e-6


def test_values_that_are_not_finite_are_left_out_and_counted():
    x = np.float32([[1, np.nan], [3, np.inf], [np.nan, 4], [8, 6]])
    buffer = rp.Buffer(4)
    state = filled(buffer, {"x": x[:, None]})
    for found in scanned(rp.Normalizer.init(x[0]), x), buffer.normalizer(state, "x"):
        assert (found.count, found.not_finite.tolist(), found.max.tolist()) == (4, [1, 2], [8, 6])
        np.testing.assert_allclose((found.mean, found.std), [[4, 5], [np.std([1, 3, 8]), 1]], 1e-6)
    assert buffer.quantiles(state, "x", [0.5, 1]).tolist() == [[3, 5], [8, 6]]


def test_one_built_from_known_statistics_can_be_a_carry():
    known = rp.Normalizer(*map(jnp.float32, (2, 1, 1, 0, 2)))
    assert_describes(scanned(known, np.float32([4, 6])), [0, 2, 4, 6])


def test_devices_share_their_values():
    x = np.float32(RNG.normal(5, 2, (2, 50, 3)) * [[[1]], [[10]]])
    mask = RNG.random((2, 50)) < [[0.2], [0.9]]
    update = jax.pmap(lambda x, mask: rp.Normalizer.init(x[0]).update(x, mask, "i"), "i")
    both = jax.device_get(update(x, mask))
    for device in 0, 1:
        assert_describes(jax.tree.map(lambda y, k=device: y[k], both), x[mask])


@pytest.mark.parametrize(
    ("x", "mask", "message"),
    [
        ({"a": np.ones(3)}, None, "x has the structure"),
        (
            {"a": np.ones((3, 5)), "b": np.ones(3)},
            None,
            r"x\['a'\] .* ends in the example's, \(3,\)",
        ),
        ({"a": np.ones((5, 3)), "b": np.ones(4)}, None, r"leading axes \(4,\) and \(5,\)"),
        ({"a": np.ones((5, 3)), "b": np.ones(5)}, np.ones(3, bool), r"mask has shape \(3,\)"),
    ],
)
def test_bad_values_are_refused_by_name(x, mask, message):
    with pytest.raises(ValueError, match=message):
        rp.Normalizer.init({"a": np.zeros(3), "b": 0.0}).update(x, mask)


def test_statistics_of_frame_numbers_are_not_applied_to_pictures():
    normalizer = rp.Normalizer.init({"camera": 0, "joints": np.zeros(3)})
    normalizer.normalize({"camera": np.ones((8, 2)), "joints": np.ones((8, 3))})
    with pytest.raises(ValueError, match=r"x\['camera'\] has 4 axes before .* another leaf has 1"):
        normalizer.normalize({"camera": np.ones((8, 6, 6, 3)), "joints": np.ones((8, 3))})


@pytest.fixture
def in_small_chunks(monkeypatch):
    for name, value in {"_CHUNK_STEPS": 64, "_SORTED_AT_ONCE": 500, "_MOST_IN_MEMORY": 99}.items():
        monkeypatch.setattr(fields, name, value)


@pytest.mark.parametrize("kept", ["state", "sharded", "folder"])
def test_a_buffers_statistics_cover_its_stored_steps(kept, in_small_chunks, tmp_path):
    obs = {
        "joints": np.float32(RNG.normal(1e4, 1, (90, 4, 5))),
        "image": np.ones((90, 4, 200), "u1"),
    }
    action, mask = (
        RNG.integers(9, size=(90, 4, 2, 3), dtype="i1"),
        RNG.random((90, 4)) < [1, 0.5, 0, 1],
    )
    steps, buffer = rp.Transition(obs, action, 0.0, False, False), rp.Buffer(4 * 70, 4)
    if kept == "sharded":
        buffer = buffer.shard(jax.make_mesh((2,), ("envs",), devices=jax.devices()[:2]), "envs")
    with rp.Replay(buffer, folder=tmp_path if kept == "folder" else None) as replay:
        replay.extend(steps, mask=mask)
        for field, x in (("obs", "joints"), obs["joints"]), ("action", action):
            stored = np.concatenate([x[mask[:, env], env][-70:] for env in range(4)])
            assert_describes(replay.normalizer(field), stored, 1e-4)
            expected = np.float32(np.quantile(np.float64(stored), [0.01, 0.5, 1], axis=0))
            np.testing.assert_array_equal(replay.quantiles(field, [0.01, 0.5, 1]), expected)
        assert replay.quantiles("obs", 0.5)["image"].tolist() == [1] * 200


def test_statistics_refuse_by_name():
    buffer = rp.Buffer(4)
    state = filled(buffer, {"x": np.ones((2, 1))})
    with pytest.raises(ValueError, match=r"record has no field 'y'\. Its fields are 'x'"):
        buffer.normalizer(state, "y")
    with pytest.raises(ValueError, match="quantiles: q must be from 0 to 1"):
        buffer.quantiles(state, "x", [1, 99])
    with pytest.raises(ValueError, match="normalizer: the buffer is empty"):
        buffer.normalizer(buffer.clear(state), "x")
