"""Ctrl-C, at whichever line of a call it lands, tears no step."""

import itertools
import signal

import numpy as np
import pytest

from jaxreplay.host.collector import Collector
from tests.host.envs import MODES, assert_untorn, coin, counters, counting, joined
from tests.host.test_pools import Shuffled
from tests.signals import interrupted

pytestmark = pytest.mark.usefixtures("ctrl_c_raises")


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [*MODES, "list", "pool"])
def test_an_interrupt_at_any_line(kind):
    envs = Shuffled() if kind == "pool" else counters(kind)
    collector = Collector(envs, counting, carry=np.zeros(1, int))
    collector.collect(None, 2)
    for line in itertools.count(step=2):
        if not interrupted(lambda: collector.collect(None, 2), line):
            break
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        chunk = joined(collector.collect(None, 2))
        assert all(episode.length == 2 + episode.env % 3 for episode in collector.episodes)
        moves = (chunk.next_obs - chunk.obs)[chunk.valid]
        assert (moves == [0, 0, 1]).all(), line
        assert (chunk.extras["seen"] == chunk.obs).all(), line
        assert (chunk.extras["carry"] == 0)[chunk.first].all(), line
    assert line > 100


def test_an_interrupt_while_keys_are_drawn_loses_only_that_call(monkeypatch):
    class Interrupted(np.random.Generator):
        draws = itertools.count()

        def integers(self, *args, **options):
            if next(self.draws) == 1:
                raise KeyboardInterrupt
            return super().integers(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(np.random, "default_rng", lambda seed: Interrupted(np.random.PCG64(seed)))
        collector = Collector(counters(), coin, seed=0)
    with pytest.raises(KeyboardInterrupt):
        collector.collect(None, 1000)
    steps = collector.collect(None, 1000)
    assert 0.45 < steps.action.mean() < 0.55
    assert_untorn(steps)
