"""Saving a training run, its buffer included, and resuming it."""

import json
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxreplay as rp
from jaxreplay.examples.common import Progress
from jaxreplay.examples.networks import Learner
from jaxreplay.validation.settings import require


def save(
    folder: Path,
    collector: rp.Collector,
    buffer: rp.Buffer,
    state: Any,
    learner: Learner,
    progress: Progress,
) -> None:
    """Saves the run as of its latest validation.

    Each of the two parts is replaced atomically. A run that is killed between them resumes with
    replay that is a little newer than its network, which does an off-policy learner no harm.
    """
    rp.save(folder / "buffer", buffer, state)
    leaves = jax.tree.leaves((learner, progress.best))
    np.savez(
        folder / "partial.npz",
        *leaves,
        curve=progress.curve,
        env=progress.args.env,
        collector=json.dumps(collector.get_state()),
    )
    (folder / "partial.npz").replace(folder / "learner.npz")


def resume(
    folder: Path, collector: rp.Collector, buffer: rp.Buffer, learner: Learner, progress: Progress
) -> tuple[Any, Learner]:
    """Resumes the collector, and returns the saved buffer state and learner, or `None, learner`."""
    # Fail on a missing library or a bad folder now, and not at the first save.
    require("tensorstore", "checkpoint")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "learner.npz").exists():
        return None, learner
    if not zipfile.is_zipfile(folder / "learner.npz"):
        raise SystemExit(f"{folder / 'learner.npz'} is damaged. Remove it to start again.")
    with np.load(folder / "learner.npz") as saved:
        if saved["env"] != progress.args.env:
            raise SystemExit(
                f"--checkpoint {folder} holds a run on {saved['env']}, but --env is "
                f"{progress.args.env}. Use that env, or another folder."
            )
        like, tree = jax.tree.flatten((learner, learner.net))
        leaves = jax.device_put([saved[f"arr_{i}"] for i in range(len(like))])
        progress.curve = [(int(steps), score) for steps, score in saved["curve"].tolist()]
        now: dict[str, Any] = collector.get_state()
        if "collector" in saved:
            then = json.loads(saved["collector"].item())
        else:  # Version 0.1 saved only the count of steps.
            then = now | {"num_steps": progress.curve[-1][0]}
    if (workers := len(then.get("workers", ()))) != len(now.get("workers", ())):
        raise SystemExit(f"--checkpoint {folder} holds a run with {workers} --ray-workers.")
    collector.set_state(then)
    learner, progress.best = jax.tree.unflatten(tree, leaves)
    buffer, state = rp.load(folder / "buffer", buffer)
    steps = collector.num_steps
    progress.bar.write(f"Resumed at step {steps}, with {buffer.size(state)} steps of replay.")
    return state, learner
