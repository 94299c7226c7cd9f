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
FLAG_KINDS = ("terminated", "truncated", "done", "first", "last")
"""The kinds that are set in some rows, and unset in the others."""

_SUBJECT = (
    r"(act(ion)?s?|legal|avail\w*|rew(ard)?s?|bonus|cost|contacts?|touch|collisions?|effector|grasp"
    r"|visit|player|person|goals?|attention|seg\w*|image|pixels?|q?pos(ition|e)?|q?vel\w*|xy)"
)
_OTHER_SUBJECT = (
    rf"^(is )?(first|last|start|end|init|initial|final) {_SUBJECT}\b"
    rf"|\b{_SUBJECT} (masks?|alive)$|\b(masks?|alive|valid) {_SUBJECT}$"
)
_MASK = r"\bmasks?\b"


@functools.lru_cache(1024)
def kind_of(name: str) -> str | None:
    """The kind of the column or group at the path `name`."""
    if re.fullmatch(rf"{_OBS}_", name):  # as in s, a, r, s_
        return "next_obs"
    kind = _first_kind(own := _own_words(name))
    if kind == "discount":  # In `done_mask`, the other word says what is marked.
        marked = _first_kind(re.sub(_MASK, "", own).strip())
        return marked if marked in FLAG_KINDS else kind
    return kind or ("next_obs" if re.search(r"\bnext", _words(name)) else None)


def is_mask(name: str) -> bool:
    """Whether it is called a mask, and so could mark rows with 0 as well as with 1."""
    return bool(re.search(_MASK, _own_words(name)))


def may_precede_reset(name: str) -> bool:
    """Whether it could mark the row before a reset as well as the one after."""
    return "reset" in _own_words(name)


def has_other_subject(name: str) -> bool:
    """Whether the marker's word describes something else, as in `first_contact`."""
    return bool(re.search(_OTHER_SUBJECT, _own_words(name)))


def is_id(name: str) -> bool:
    """Whether it is named as an id, where a bare `path` could as well hold coordinates."""
    return bool(re.search(rf"({_NUMBER}|episode)$", _own_words(name)))


def _first_kind(words: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, words)), None)


@functools.lru_cache(1024)
def _own_words(name: str) -> str:
    return _words(name.rpartition("/")[2])


def _words(text: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", text)).lower()
