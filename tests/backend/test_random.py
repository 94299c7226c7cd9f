import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay.backend.random import folded_in, int_below, random_words, threefry


def test_below_is_the_top_of_a_96_bit_product():
    rng = np.random.default_rng(0)
    bits = np.append(rng.integers(0, 2**32, (2, 999), np.uint32), np.uint32([[2**32 - 1]] * 2), 1)
    bound = np.append(rng.integers(1, 2**31, 999), 2**31 - 1)
    expected = [
        ((int(a) << 32) + int(b)) * int(n) >> 64 for a, b, n in zip(*bits, bound, strict=True)
    ]
    assert int_below(jnp.asarray(bits), jnp.asarray(bound, jnp.int32)).tolist() == expected


def test_threefry_gives_the_published_answer_for_zeros():
    zero = jnp.zeros(1, jnp.uint32)
    x, y = threefry(jnp.zeros(2, jnp.uint32), zero, zero)
    assert (x[0], y[0]) == (np.uint32(0x6B200159), np.uint32(0x99BA4EFE))


def test_the_words_are_those_of_jaxs_own_cipher():
    high, low = random_words(jax.random.key(2**20 + 7), (3, 50))
    np.testing.assert_array_equal(high ^ low, jax.random.bits(jax.random.key(2**20 + 7), (3, 50)))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_folding_in_gives_what_jax_gives(impl):
    keys, numbers = (
        jax.random.split(jax.random.key(3, impl=impl), 2),
        np.uint32([[0, 7], [2**32 - 1, 7]]),
    )
    found = folded_in(jax.random.key_data(keys), jax.numpy.asarray(numbers), impl)
    for at, number in np.ndenumerate(numbers):
        assert found[at] == jax.random.fold_in(keys[at[1]], number)
