"""What a buffer holds, for people."""

from jaxreplay.summary.stats import stats_of
from jaxreplay.summary.summary import Summary, summarize

__all__ = ["Summary", "stats_of", "summarize"]
