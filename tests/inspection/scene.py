"""One small buffer with every kind of episode end, which the summary and plot tests share."""

import jax
import numpy as np

import jaxreplay as rp

BUFFER = rp.Buffer(
    32, 4, view=rp.NStep(2, gamma=0.5, partial=False), sampler=rp.Prioritized(0.5, epsilon=0)
)
# T terminated, L time limit, B both, R a reset with no flag after this step, - no step.
SCRIPT = ["..T..L.R..", ".B........", "----------", "..--------"]


def steps():
    """`[10, 4]`. The reward is the time plus 1, and a 2 x 2 observation holds a running number."""
    script = np.array([list(row) for row in SCRIPT]).T
    ended = np.isin(script, list("TLBR"))
    time = np.arange(10, dtype=np.float32)[:, None] + np.zeros(4, np.float32)
    obs = time + 100 * (np.cumsum(ended, 0) - ended).astype(np.float32)
    obs = np.broadcast_to(obs[..., None, None], (10, 4, 2, 2))
    return rp.Trajectory(
        obs=obs,
        action=np.zeros((10, 4), np.int32),
        reward=time + 1,
        terminated=np.isin(script, list("TB")),
        truncated=np.isin(script, list("LB")),
        next_obs=obs + 1,
        valid=script != "-",
    )


def empty(buffer=BUFFER):
    return buffer.init(jax.tree.map(lambda x: x[0, 0], steps()))


def filled(buffer=BUFFER, state=None):
    """Envs 0 and 1 hold times 2 to 9. A step's priority is its reward squared."""
    state = empty(buffer) if state is None else state
    return buffer.extend(state, steps(), priority=steps().reward ** 2)
