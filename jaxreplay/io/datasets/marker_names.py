"""What a column could hold, going by the words of its name."""

import functools
import re

_EPISODE = r"(episodes?|eps?|trajs?|trajectory|trajectories|demos?|rollouts?|paths?|seq|sequence)"
_NUMBER = r"(ids?|idxs?|index|indexes|indices|num|number|no|count|counter)"
_OBS = r"(o|obs?|observations?|s|states?)"
_STEP = r"(t|times?|steps?|time ?steps?|timestamps?|frames?)"

_KINDS = {
    "valid": r"\b(valids?|filled|next step ?types?)\b",
    "padding": r"\b(pad|padded|padding)\b",
    "step_type": r"\bstep ?types?\b",
    "next_obs": rf"\b(next|new|successor) ?{_OBS}\b|\b{_OBS} ?(next|prime|tp 1|t 1|2$)",
    "discount": r"\b(not|non) ?(done|termin)"
    r"|\b(masks?|conts?|p?continu\w*|alive|bootstrap\w*|discounts?|gammas?)\b",
    "truncated": r"trunc|\btimed? ?(out|limit)",
    "terminated": r"termin|\b(terms?|dead|death|absorbing|game ?over)\b",
    "done": r"done|^d$",
    "last": r"\b((is)?last|(episode)?ends?|ended|eoe|eos|final|finished|over|boundar(y|ies))\b",
    "first": r"\b((is)?firsts?|(episode)?starts?|begins?|resets?|init|initial|new episode)\b",
    "step": rf"^({_EPISODE} |elapsed |env )?{_STEP}( {_NUMBER}| in {_EPISODE})?$",
    "episode": rf"\b{_EPISODE} ?{_NUMBER}\b|^{_EPISODE}$|^(env|worker) {_NUMBER}$",
    "lengths": r"\b(lens?|lengths?|offsets?|splits?|indices)\b",
    "reward": r"rew|^r$",
}
"""The first match counts. A kind that is also a role has the role's name."""


@functools.lru_cache(1024)
def kind_of(name: str) -> str | None:
    """The kind of the column or group at the path `name`."""

    def words(text: str) -> str:
        return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", text)).lower()

    own = words(name.rpartition("/")[2])
    kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, own)), None)
    return kind or ("next_obs" if re.search(r"\bnext", words(name)) else None)
