"""The loops that step envs and fill a block of rows, all on the host."""

from jaxreplay.host.claims import Claim
from jaxreplay.host.envs.base import EnvSource
from jaxreplay.host.steppers.base import Collected, Stepper, StepperSettings
from jaxreplay.host.steppers.lockstep import LockstepStepper
from jaxreplay.host.steppers.staggered import StaggeredStepper

__all__ = ["Collected", "Stepper", "StepperSettings", "make_stepper"]


def make_stepper(
    source: EnvSource, claim: Claim, settings: StepperSettings, seed: int | None, first_env: int
) -> Stepper:
    """Resets the envs, and returns the loop that suits them."""
    kind = LockstepStepper if source.batch_size == source.num_envs else StaggeredStepper
    return kind(source, claim, settings, seed, first_env)
