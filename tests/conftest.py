"""Four CPU devices and seeded Hypothesis runs, for every test."""

import os

import jax
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("JAXREPLAY_EXAMPLES", 12)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
