"""Refuses to count `time_limit=` steps in files or groups that could begin within an episode."""

import math

import numpy as np

from jaxreplay.io.datasets.columns import problem
from jaxreplay.io.datasets.ends import Ends
from jaxreplay.io.datasets.findings import Findings
from jaxreplay.io.datasets.tables import Table


def doubt_first_episode(table: Table, ends: Ends, findings: Findings) -> None:
    """Notes if the time limits would fall elsewhere, had the table gone on from the one before."""
    limit, found = table.options.time_limit, table.found.keys()
    if not table.origin.shard or limit is None or limit == math.inf:
        return
    if table.has_finals or "truncated" in found or {"terminated", "done"} <= found:
        return  # The count decides nothing.
    flagged = ends.terminated | ends.truncated
    last_rows = np.flatnonzero(flagged | ends.closing)
    carried, lengths = findings.unfinished, np.diff(last_rows, prepend=-1)
    lengths[0] += carried
    findings.unfinished = 0 if flagged[-1] else int(lengths[-1] % limit)

    doubt = findings.doubts["shards split episodes"]
    doubt.confirmed |= not table.origin.episode or len(lengths) > 1
    ends_by_count = "terminated" not in found and (ends.terminated[last_rows[0]] or table.markers)
    if carried and doubt.error is None and lengths[0] + bool(ends_by_count) > limit:
        doubt.error = problem(
            table.label,
            "row 0 could begin an episode, or go on with the one that the file or group before it "
            "left unfinished, so time_limit= cannot tell where episodes end. If it goes on, join "
            "their columns in one dict. If each begins with an episode, pass them as a list of "
            "dicts.",
        )
