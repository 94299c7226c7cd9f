"""PettingZoo's classic games: those of turns are refused, and the advice gives the right steps."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils import aec_to_parallel, turn_based_aec_to_parallel

import jaxreplay as rp
from tests.host.envs import of_env


def rock_and_paper(params, obs, key):
    return jnp.array([[0, 1]]), None


@pytest.mark.parametrize("make", [rps.parallel_env, lambda: aec_to_parallel(rps.env())])
def test_a_game_of_simultaneous_moves_is_collected_as_a_parallel_env(make):
    with pytest.raises(TypeError, match=r"parallel_env\(\).*aec_to_parallel"):
        rp.Collector(rps.env(), rock_and_paper)
    collector = rp.Collector(make(), rock_and_paper, seed=0)
    own = of_env(collector.collect(None, 16), 0)
    assert own.reward.tolist() == [[-1, 1]] * 16
    assert own.next_obs["observation"].tolist() == [[1, 0]] * 16
    assert collector.episodes[0].return_.tolist() == [-15, 15]


@pytest.mark.parametrize("wrap", [lambda game: game, turn_based_aec_to_parallel])
def test_a_game_of_turns_is_refused(wrap):
    with pytest.raises(TypeError, match=r"turn-based.*OnePlayer.*Turn-based games"):
        rp.Collector(wrap(tictactoe.env()), rock_and_paper)


@pytest.mark.parametrize(("seat", "outcome"), [("player_1", 1), ("player_2", -1)])
def test_the_manuals_wrapper_gives_a_player_its_moves_and_its_reward(seat, outcome):
    page = (Path(__file__).parents[2] / "docs/multi-agent.md").read_text("utf-8")
    manual = {"rp": rp}
    exec(page.split("## Turn-based games")[1].split("```python")[1].split("```")[0], manual)

    def first_free(params, obs, key):
        return obs["action_mask"].argmax(-1), None

    # With the squares filled in order, the first player completes 2, 4, 6.
    env = manual["OnePlayer"](tictactoe.env(), seat, lambda obs, _: obs["action_mask"].argmax())
    moves = list(range(outcome == -1, 7, 2))
    own = of_env(rp.Collector(env, first_free, seed=0).collect(None, 2 * len(moves)), 0)
    assert own.action.tolist() == 2 * moves
    assert own.reward.tolist() == 2 * ([0] * (len(moves) - 1) + [outcome])
    np.testing.assert_array_equal(own.terminated, own.reward != 0)
