"""The kernels written for a TPU and for a GPU, run here against the list model."""

import jax
import numpy as np
import pytest
from jax import lax

import jaxreplay as rp
from jaxreplay.backend import indexing
from tests.core.test_model import STACKS
from tests.helpers import at, filled, quick_for, walk
from tests.twin import EVERY_CALL, TILES, Twin

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture(scope="module", params=["cpu", "tpu", "cuda"])
def platform(request):
    """Each `platform_dependent` takes this platform's branch."""

    def chosen(*args, default, **branches):
        return branches.get(request.param, default)(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lax, "platform_dependent", chosen)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "view",
    quick_for([rp.NStep(3, 0.5), rp.Sequences(3, episodes="within", stride=2, burn_in=2)], 1),
    ids=str,
)
def test_they_agree_with_the_list_model(platform, view):
    sampler = rp.Prioritized(0.7, 0.6, 0.1, normalize="buffer")
    # With more than 64 steps an env, the leaves of the tree are rows of 128.
    buffer = rp.Buffer(3 * 65, 3, view=view, sampler=sampler, frame_stack=STACKS)
    Twin(buffer, seed=1).play(EVERY_CALL)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_leaves_of_every_kind_of_width_come_back(platform, dtype):
    rng = np.random.default_rng(0)
    obs = [rng.integers(1, 200, (8, 2, w)).astype(dtype) for w in (1, 3, 17, 100, 120, 9000)]
    steps, buffer = walk(obs), rp.Buffer(10, 2)
    data = buffer.read(filled(buffer, steps), at(2, 6, 1, env=1)).data
    for got, added in zip(jax.tree.leaves(data), jax.tree.leaves(steps), strict=True):
        np.testing.assert_array_equal(got[:2], added[[2, 6], 1])
        assert not got[2].any()


@pytest.mark.thorough
def test_compressed_pictures_of_every_narrow_dtype_come_back(platform):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 2**16, (8, 2, 41, 50), np.uint16)
    obs = [pixels, pixels.astype(np.uint8), pixels < 2**15]
    buffer = rp.Buffer(14, 2, compression=rp.ChangedTiles(1))
    state = filled(buffer, walk(obs))
    for got, added in zip(buffer.read(state, at(6, env=1)).data.next_obs, obs, strict=True):
        np.testing.assert_array_equal(got[0], added[7, 1], strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda"], indirect=True)
def test_a_compressed_buffer_agrees_with_the_list_model_as_on_a_gpu(platform):
    buffer = rp.Buffer(2 * 21, 2, view=rp.NStep(3, 0.5), frame_stack=STACKS, compression=TILES)
    Twin(buffer, seed=0).play(EVERY_CALL)


def test_they_work_under_vmap(platform):
    buffer, x = rp.Buffer(8, 2), np.arange(3 * 6 * 2 * 7).reshape(3, 6, 2, 7)

    def newest(x):
        state = buffer.extend(buffer.init(x[0, 0]), x)
        return buffer.read(state, buffer.newest(state)).data

    np.testing.assert_array_equal(jax.vmap(newest)(x), x[:, -1])


@pytest.mark.thorough
def test_no_scatter_claims_unique_indices_for_repeated_ones(platform, monkeypatch):
    real, claims = indexing._scatter, []

    def watched(array, address, values, unique=False, **more):
        if unique:
            jax.debug.callback(lambda x: claims.append(len(np.unique(x)) == len(x)), address)
        return real(array, address, values, unique=unique, **more)

    monkeypatch.setattr(indexing, "_scatter", watched)
    monkeypatch.setattr(indexing, "SHORT", 0)
    # A capacity that no other test has, so that every call is traced here.
    twin = Twin(rp.Buffer(3 * 7, 3, view=rp.Episodes(3), frame_stack=STACKS), seed=3, long=60)
    for call in ("add", "extend", "write"):
        getattr(twin, call)()
    jax.effects_barrier()
    assert len(claims) > 10 and all(claims)
