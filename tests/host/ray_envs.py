"""Envs that say which seed and process their steps came from, for workers to import."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import jaxreplay as rp

PATIENCE = 120
SEED, EPISODE, STEP, PID = range(4)
IDENTITY = 4


class Stamped(gym.Env):
    """Observes `[seed, episode, step, pid]`, then padding. The reward is the step's number from 1.

    Even episodes hit a time limit after `length` steps, and odd ones terminate.
    """

    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=7, size=IDENTITY, before_step=None, on_close=None):
        self.observation_space = gym.spaces.Box(0, 2**31 - 1, (size,), np.int32)
        self.length, self.before_step, self.on_close = length, before_step, on_close
        self.state, self.calls = np.zeros(size, np.int32), 0

    def reset(self, *, seed=None, options=None):
        if seed is None:
            self.state[[EPISODE, STEP]] = self.state[EPISODE] + 1, 0
        else:
            self.state[:IDENTITY] = seed, 0, 0, os.getpid()
        return self.state.copy(), {}

    def step(self, action):
        self.calls += 1
        if self.before_step:
            self.before_step(self.calls)
        self.state[STEP] += 1
        ended, odd = self.state[STEP] == self.length, self.state[EPISODE] % 2 == 1
        return self.state.copy(), float(self.state[STEP]), ended and odd, ended and not odd, {}

    def close(self):
        if self.on_close:
            self.on_close()


def stay(params, obs, key):
    return np.zeros(len(obs), np.int32), None


def stamped(seed, policy=stay, **settings):
    """A collector of two `Stamped` envs."""
    envs = SyncVectorEnv([lambda: Stamped(**settings)] * 2, autoreset_mode="SameStep")
    return rp.Collector(envs, policy, seed=seed)


def pid_of(steps):
    return int(np.asarray(steps.obs)[0, 0, PID])


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail("the condition never held")
        time.sleep(0.02)


def has_ended(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True
