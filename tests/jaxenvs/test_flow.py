"""What `step` does with `info` is read from a trace, alike on every version of jax."""

import jax
import jax.numpy as jnp
import pytest
from flax import struct

from jaxreplay.jaxenvs.flow import info_flow


class EnvState(struct.PyTreeNode):
    obs: jax.Array
    info: dict
    metrics: dict


@pytest.mark.parametrize("under", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_it_finds_the_counts_that_are_read_and_the_entries_that_are_not_written(under):
    def step(state):
        info = state.info | {"level": state.info["level"] + 1}
        return state.replace(obs=state.obs + info["steps"] * info["goal"], info=info)

    zero = jnp.zeros(())
    state = EnvState(zero, {"goal": zero, "level": zero}, {})
    flow = info_flow(under(step), state, {"steps": zero, "truncation": zero})
    assert flow.read == {"steps"}
    assert {path[-1].key for path in flow.unwritten} == {"goal", "steps", "truncation"}
