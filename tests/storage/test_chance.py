import jax.numpy as jnp
import numpy as np

from jaxreplay.storage.chance import below


def test_below_is_the_top_of_a_96_bit_product():
    rng = np.random.default_rng(0)
    bits = np.append(rng.integers(0, 2**32, (2, 999), np.uint32), np.uint32([[2**32 - 1]] * 2), 1)
    bound = np.append(rng.integers(1, 2**31, 999), 2**31 - 1)
    expected = [
        ((int(a) << 32) + int(b)) * int(n) >> 64 for a, b, n in zip(*bits, bound, strict=True)
    ]
    assert below(jnp.asarray(bits), jnp.asarray(bound, jnp.int32)).tolist() == expected
