"""What a column could hold, going by the words of its name."""

import functools
import re

_EPISODE = (
    r"(episodes?|ep[is]?|trajs?|trajectory|trajectories|demos?|rollouts?|paths?|seq|sequence"
    r"|trial|run|game|session|clip)"
)
_NUMBER = r"(u{0,2}ids?|idxs?|index|indexes|indices|num|number|no|nr|count|counter|key|name|seed)"
_OBS = r"(o|obs?|observations?|s|states?)"
_STEP = r"(t|times?|steps?|time ?steps?|timestamps?|frames?)"

_KINDS = {
    "valid": r"\b(valids?|filled|next step ?types?)\b",
    "padding": r"\b(pad|padded|padding)\b",
    "step_type": r"\bstep ?types?\b",
    "next_obs": rf"\b(next|new|successor|post) ?{_OBS}\b|\b{_OBS} ?(next|prime|after|tp 1|t 1|2$)"
    r"|\b(final|terminal) ?obs",
    "discount": r"\b(not|non) ?(done|termin)"
    r"|\b(masks?|p?conts?|p?continu\w*|alive|bootstrap\w*|discounts?|gammas?)\b",
    "truncated": r"trunc|\btimed? ?(out|limit)|\b(cut ?off|interrupted)\b",
    "terminated": r"termin|\b(terms?|dead|death|absorbing|game ?over)\b",
    "done": r"done|^d$",
    "last": rf"\b(is|{_EPISODE})?(last(step)?|end(s|ed|ing|of\w+)?|final|finish(ed)?|over)\b"
    r"|\b(eo[est]|boundar(y|ies))\b",
    "first": rf"\b(is|{_EPISODE})?(first(s|step)?|(re)?start(s|ed|ing)?|begin(s|ning)?|resets?)\b"
    rf"|\b(init|initial|new ?{_EPISODE})\b|^(is )?new$",
    "step": rf"^({_EPISODE}|elapsed|env|current)? ?{_STEP} ?({_NUMBER}|(in|of) {_EPISODE})?$",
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

    if re.fullmatch(rf"{_OBS}_", name):  # as in s, a, r, s_
        return "next_obs"
    own = words(name.rpartition("/")[2])
    kind = next((kind for kind, pattern in _KINDS.items() if re.search(pattern, own)), None)
    return kind or ("next_obs" if re.search(r"\bnext", words(name)) else None)
