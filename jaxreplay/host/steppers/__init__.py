"""The loops that step envs and fill a block of rows, all on the host."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.host.blocks import BlockLayout
from jaxreplay.host.carries import Carry
from jaxreplay.host.claims import Claim
from jaxreplay.host.envs.base import EnvSource, ResetResult, StepResult
from jaxreplay.host.episodes import Episode, EpisodeTally
from jaxreplay.host.infos import InfoColumns, InfoKeys
from jaxreplay.host.keys import KeyStream, following_seed
from jaxreplay.host.policy import Critic, Policy
from jaxreplay.host.runners import Jitted, Unjitted
from jaxreplay.host.spaces import Leaves
from jaxreplay.host.steppers.base import Stepper, StepperSettings
from jaxreplay.host.steppers.lockstep import LockstepStepper
from jaxreplay.host.steppers.staggered import StaggeredStepper
from jaxreplay.records import PyTree, Trajectory
from jaxreplay.validation.describing import describe
from jaxreplay.validation.settings import check_choice, check_int

__all__ = ["Stepper", "StepperSettings", "make_stepper"]


def make_stepper(
    source: EnvSource, claim: Claim, settings: StepperSettings, seed: int | None, first_env: int
) -> Stepper:
    """Resets the envs, and returns the loop that suits them."""
    kind = LockstepStepper if source.batch_size == source.num_envs else StaggeredStepper
    return kind(source, claim, settings, seed, first_env)
