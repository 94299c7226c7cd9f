"""Connects to a Ray cluster, and checks a worker's options against it."""

from __future__ import annotations

import signal
import threading
import warnings
from collections.abc import Mapping
from typing import Any

from jaxreplay.validation.settings import require

_RESOURCE_OPTIONS = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
_REFUSED_OPTIONS = {
    "max_task_retries": "Ray would then collect a lost rollout again, out of order",
    "get_if_exists": "each RayCollector needs a worker of its own",
}


def import_ray() -> Any:
    """Returns the `ray` module, or raises an error that names the extra."""
    return require("ray", "ray", where="RayCollector")


def pickled(name: str, value: Any) -> bytes:
    """Pickles `value` as Ray does, so that lambdas and closures work."""
    dumps = import_ray().cloudpickle.dumps
    try:
        return bytes(dumps(value))
    except Exception as error:
        raise TypeError(
            f"RayCollector: {name} must be sent to another process, but cannot be pickled: "
            f"{error}. Create such objects inside make_collector."
        ) from error


def check_options(options: Mapping[str, Any]) -> None:
    """Refuses the options of Ray that would break a collector's promises."""
    for name, reason in _REFUSED_OPTIONS.items():
        if options.get(name):
            raise ValueError(f"RayCollector: {name} cannot be set, because {reason}. Leave it out.")


def connect() -> None:
    """Starts Ray, unless the user has."""
    ray = import_ray()
    if ray.is_initialized():
        return
    handler = signal.getsignal(signal.SIGTERM)
    with warnings.catch_warnings():
        # JAX warns of any fork, but Ray's children run another program at once.
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)
        ray.init(include_dashboard=False)
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray has replaced it with its own.


def session() -> tuple[str, str] | None:
    """Identifies the latest `ray.init`, or returns None after `ray.shutdown`."""
    ray = import_ray()
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def spread(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds the option that makes workers take turns among the nodes, unless the user places them.

    Ray's default fills half of the learner's node before it uses another.
    """
    if "placement_group" in options or import_ray().util.get_current_placement_group():
        return options
    return {"scheduling_strategy": "SPREAD", **options}


def check_some_node_fits(options: Mapping[str, Any]) -> None:
    """Raises if no node has the resources for a worker. Ray itself would wait for ever."""
    needs = _needs(options)
    nodes = [node["Resources"] for node in import_ray().nodes() if node["Alive"]]
    if not any(all(node.get(name, 0) >= needs[name] for name in needs) for node in nodes):
        most = {name: max(node.get(name, 0) for node in nodes) for name in needs}
        raise ValueError(
            f"RayCollector: a worker needs {needs}, but no node of the cluster has all of that. "
            f"The most that any has is {most}. Ask for less, or add such a node first."
        )


def describe_demand(options: Mapping[str, Any]) -> str:
    """Returns a sentence that compares a worker's needs with the cluster's free resources."""
    free = import_ray().available_resources()
    needs = _needs(options) or {"CPU": 1}  # Ray places any actor only where there is a CPU.
    available = {name: free.get(name, 0) for name in needs}
    return f"It has the options {dict(options)}, and the cluster has {available} free."


def _needs(options: Mapping[str, Any]) -> dict[str, float]:
    needs = {name: options.get(option) for option, name in _RESOURCE_OPTIONS.items()}
    needs |= options.get("resources") or {}
    return {name: amount for name, amount in needs.items() if amount}
