"""The autoreset mode of a batch of envs, as the envs or the user declare it."""

from __future__ import annotations

from typing import Any

from jaxreplay.host.envs.answers import wrapper_chain

MODES = (
    "'NextStep' if the step after an episode's last only resets the env; 'SameStep' if the last "
    "step returns the next episode's first observation, and the final one in info['final_obs']; "
    "or 'Disabled' if the env waits for reset(options={'reset_mask': m})"
)


def declared_mode(envs: Any, given: Any, of_library: str | None = None) -> str:
    """The name of the `AutoresetMode`. Raises unless there is exactly one.

    Args:
        given: The user's `autoreset_mode=`.
        of_library: The one mode that these envs' library has.
    """
    kind = type(envs).__name__
    own, given = _name(_own_mode(envs) or of_library), _name(given)
    if own and given and own != given:
        raise ValueError(
            f"Collector: autoreset_mode is {given}, but this {kind} declares {own}. The argument "
            "changes no env: leave it out, and choose the mode when you build the envs."
        )
    if not (mode := own or given):
        raise ValueError(
            f"Collector: this {kind} declares no autoreset mode, so its steps could be read in "
            f"several ways. Pass autoreset_mode={MODES}."
        )
    if mode == "SAME_STEP":
        _refuse_observation_wrappers(envs)
    if mode == "DISABLED" and not given:
        _refuse_unknown_resets(envs)
    return mode


def _name(mode: Any) -> str | None:
    from gymnasium.vector import AutoresetMode

    if mode is None:
        return None
    if not any(mode in (known, known.value) for known in AutoresetMode):
        raise ValueError(f"Collector: the autoreset_mode is {mode!r}, but must be {MODES}.")
    return AutoresetMode(mode).name


def _own_mode(envs: Any) -> Any:
    """That of the outermost wrapper that declares another than what it wraps, or else the env's."""
    from gymnasium.vector import VectorWrapper

    while isinstance(envs, VectorWrapper):
        if _in_metadata(envs) not in (None, _in_metadata(envs.env)):
            return _in_metadata(envs)
        envs = envs.env
    # The attribute comes before the metadata, which instances of one class may share.
    return getattr(getattr(envs, "unwrapped", envs), "autoreset_mode", None) or _in_metadata(envs)


def _in_metadata(envs: Any) -> Any:
    from gymnasium.vector import VectorEnv

    metadata = getattr(envs, "metadata", {})
    # ALE writes its mode into the dict that every env with no metadata of its own inherits.
    return None if metadata is VectorEnv.metadata else metadata.get("autoreset_mode")


def _refuse_unknown_resets(envs: Any) -> None:
    """A wrapper's `reset` may clear what it keeps for every env, whatever the mask."""
    from gymnasium.vector import VectorWrapper

    for layer in wrapper_chain(envs):
        if isinstance(layer, VectorWrapper) and not layer.reset.__module__.startswith("gymnasium."):
            raise ValueError(
                f"Collector: {type(layer).__name__} has a reset of its own, which in DISABLED mode "
                "is called whenever one env ends, and may clear what it keeps for the others. "
                "Build the envs with autoreset_mode='NextStep'. Or, if it resets only the envs of "
                "options['reset_mask'], pass autoreset_mode='Disabled' to the Collector."
            )


def _refuse_observation_wrappers(envs: Any) -> None:
    from gymnasium.vector import VectorObservationWrapper

    for layer in wrapper_chain(envs):
        resets_at_once = _name(_own_mode(layer)) in (None, "SAME_STEP")
        if resets_at_once and isinstance(layer, VectorObservationWrapper):
            raise ValueError(
                f"Collector: {type(layer).__name__} changes the observations of envs in SAME_STEP "
                "mode, but not their info['final_obs']. Build the envs with "
                "autoreset_mode='NextStep', or change the observations in the policy."
            )
