"""What a buffer holds, for people."""
from typing import Any
class Summary: ...
def summarize(buffer: Any, state: Any) -> Summary: raise NotImplementedError
def stats_of(state: Any) -> Any: raise NotImplementedError
