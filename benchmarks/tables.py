"""What each table of the docs shows of the suites' results.

Each function takes one benchmark's workload, task, work and results, and yields its lines.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.formatting import duration, size, spread

Results = dict[str, dict[str, Any]]
Lines = Iterator[Sequence[str]]
CYCLE_SUITES = ("uniform", "prioritized", "large")


class Table(NamedTuple):
    suites: tuple[str, ...]
    lines: Callable[[str, str, str, Results], Lines]
    header: tuple[str, ...] = ()
    """Without one, a line is a label and a figure, and each version of jax gets a column."""


def speed_over(results: Results, ours: str, peer: str) -> float:
    return results[peer]["ratio"] / results[ours]["ratio"]


def cost_over(results: Results, ours: str, peer: str) -> float:
    """The time that the peer adds to the first case's, over the time that ours adds."""
    return (results[peer]["ratio"] - 1) / (results[ours]["ratio"] - 1)


def _speed(results: Results, ours: str, peer: str) -> str:
    return f"{speed_over(results, ours, peer):.2f}" if peer in results else "not run"


def _time(results: Results, name: str) -> str:
    return duration(results[name]["us"]) if name in results else "not run"


def _cycles(workload: str, task: str, work: str, results: Results) -> Lines:
    ways = {"cycle": "", "eager": ", called from Python", "add": ", adding alone"}
    if work in ways:
        label = f"Speed over flashbax{ways[work]}: {workload}, {task}"
        yield label, _speed(results, "jaxreplay", "flashbax")
    if "bare gather" in results:
        label = f"Speed of sampling alone over a bare gather: {workload}, {task}"
        yield label, _speed(results, "jaxreplay", "bare gather")


def _host_peers(workload: str, task: str, work: str, results: Results) -> Lines:
    peer = work.removeprefix("cycle beside ")
    speeds = (_speed(results, "jaxreplay", f"{peer} {way}") for way in ("bare", "+ transfer"))
    yield f"{workload}, {task}", peer, *speeds


def _growth(workload: str, task: str, work: str, results: Results) -> Lines:
    if work != "growth":
        few, many = results
        label = f"Prioritized sample and update: time with {int(many):,} envs over {int(few):,}"
        yield label, f"{results[many]['ratio']:.2f}"
        return
    unit = "steps" if task == "capacity" else "envs"
    for call in dict.fromkeys(name.rpartition(" ")[0] for name in results):
        first, *_, last = (name for name in results if name.startswith(call))
        low, high = (f"{int(name.split()[-1]):,}" for name in (first, last))
        label = f"{call.capitalize()}: time with {high} {unit} over {low}"
        yield label, f"{results[last]['us'] / results[first]['us']:.2f}"


def _compile(workload: str, task: str, work: str, results: Results) -> Lines:
    if work == "compile":
        yield f"Compile time: {workload}, {task}", _time(results, "jaxreplay")
        if "flashbax" in results:
            label = f"Compile time over flashbax's: {workload}, {task}"
            yield label, _speed(results, "flashbax", "jaxreplay")
    else:
        first, *_, last = results
        yield f"Compile time of `{last}` over `{first}`", f"{results[last]['ratio']:.2f}"


def _updates(workload: str, task: str, work: str, results: Results) -> Lines:
    shares = (spread(results.get(name)) for name in ("jaxreplay", "flashbax"))
    yield f"{workload}, {task}", _time(results, "ready batch"), *shares


def _training(workload: str, task: str, work: str, results: Results) -> Lines:
    if work != "whole update":
        what = {"round": "A round of R2D2, for 4 seeds", "first batch": "From `import` to a batch"}
        yield f"{what[work]}: time", _time(results, "jaxreplay")
        yield f"{what[work]}: speed over flashbax", _speed(results, "jaxreplay", "flashbax")
        return
    what, alone = f"Beside a small network, {task}", results["ready batch"]["us"]
    yield f"{what}: the update alone", duration(alone)
    yield f"{what}: time that jaxreplay adds", duration(alone * (results["jaxreplay"]["ratio"] - 1))
    if "flashbax" in results:
        cost = cost_over(results, "jaxreplay", "flashbax")
        yield f"{what}: flashbax's added time over that", f"{cost:.2f}"


def _round(workload: str, task: str, work: str, results: Results) -> Lines:
    label = "An update in the `dqn` example's Atari round: speed over the same update alone"
    yield label, _speed(results, "in a round", "alone")


def _hiding(workload: str, task: str, work: str, results: Results) -> Lines:
    if work == "cycle, by sampler":
        for name, x in results.items():
            yield name, duration(x["us"]), f"{x['ratio']:.2f}"


def _hiding_growth(workload: str, task: str, work: str, results: Results) -> Lines:
    if work == "cycle, by capacity":
        yield task, spread(results["10 times the capacity"])


def _windows(workload: str, task: str, work: str, results: Results) -> Lines:
    for name in list(results)[2:]:
        speeds = (_speed(results, name, peer) for peer in ("NumPy", "NumPy and device_put"))
        yield f"{workload}, {task}", f"`{name}`", _time(results, name), *speeds


def _archive(keep: str, sampler: str, work: str, results: Results) -> Lines:
    for capacity, x in results.items():
        yield f'`"{keep}"`', f"`{sampler}`", f"{int(capacity):,}", duration(x["us"])


def _replay(workload: str, task: str, work: str, results: Results) -> Lines:
    if work == "Replay loop":
        yield f"Add and sample, {task}: speed over flashbax", _speed(results, "Replay", "flashbax")
    elif work == "beside a learner":
        yield "One env and a learner: speed over NumPy", _speed(results, "Replay", "NumPy")
    else:
        yield "Collect and add: speed over a bare loop", _speed(results, "Replay", "bare loop")


def _folder(workload: str, task: str, work: str, results: Results) -> Lines:
    if work == "folder":
        x = results["folder"]
        yield f"Memory that {x['capacity']:,} steps would need without it", size(x["in_memory"])
        yield "Creating it", duration(x["create_us"])
        yield "Disk while it is empty", size(x["empty"])
        yield "Steps added each second, 256 in a call", f"{1e6 / x['step_us']:,.0f}"
        yield "A flush after those adds", duration(x["flush_us"])
        yield f"Disk for {x['steps']:,} steps of {size(x['data'])}", size(x["disk"])
        yield "Reopening it", duration(x["reopen_us"])
        yield "Peak resident memory before sampling", size(x["peak"])
        yield "Memory after sampling, without the page cache", size(x["after_sampling"])


def _folder_batches(workload: str, task: str, work: str, results: Results) -> Lines:
    if work == "batch":
        read = f"{x:.1f}" if (x := results["folder"].get("read")) else ""
        yield (
            task,
            _time(results, "folder"),
            read,
            *(_time(results, x) for x in ("TorchRL", "memory")),
        )


def _flushing(workload: str, task: str, work: str, results: Results) -> Lines:
    if work == "flushing":
        call = f"{workload}, `{task}` of {results['automatic']['steps']:.0f} steps"
        rates = (f"{1e6 / results[name]['us']:,.0f}" for name in ("automatic", "held off"))
        yield call, *rates, spread(results["automatic"])


def _collecting(workload: str, task: str, work: str, results: Results) -> Lines:
    ways = {"jaxreplay": "`collect` and `extend`", "collect and extend": "`collect` and `extend`"}
    for case, way in (ways | {"fill": "`fill`"}).items():
        for peer in "bare loop", "flashbax loop":
            if case in results and peer in results:
                yield f"{workload}, {task}, {way}: speed over a {peer}", _speed(results, case, peer)


def _policy_jit(policy: str, task: str, work: str, results: Results) -> Lines:
    for name in list(results)[1:]:
        yield policy, name, task.split()[0], _speed(results, name, "jit=True")


def _ray(workload: str, task: str, work: str, results: Results) -> Lines:
    if work == "scaling":
        label = f"{workload}, {task}: speed of workers over threads"
        yield label, _speed(results, "workers", "threads")
    elif work == "bytes":
        x = results["workers"]
        label = f"{workload}, {task}: bytes sent over the observations' own"
        yield label, f"{x['sent'] / x['own']:.2f}"


def _ray_intake(observations: str, workers: str, work: str, results: Results) -> Lines:
    if work == "intake":
        x = results["workers"]
        rate = 1e6 / x["us"]
        figures = f"{rate:,.0f}", size(rate * x["obs_bytes"]), duration(x["cpu_us"])
        yield f"{observations}, {workers}", *figures


def _rollout(envs: str, task: str, work: str, results: Results) -> Lines:
    speeds = (spread(results[name]) for name in ("add", "extend"))
    yield envs.split()[0], task.split()[0], _time(results, "Rollout"), *speeds


def _compression(workload: str, task: str, work: str, results: Results) -> Lines:
    what = f"{task} cycle" if work == "cycle" else f"{task} `{work}` alone"
    yield what, _time(results, "plain"), _time(results, "compressed"), spread(results["compressed"])


def _ratios(env: str, task: str, work: str, results: Results) -> Lines:
    x = results["jaxreplay"]
    sizes = (size(x["bytes"]), f"{x['plain'] / x['bytes']:.1f}") if "bytes" in x else ("", "")
    yield env, f"{x['reached']:.3g}", *sizes


def _million(env: str, setting: str, work: str, results: Results) -> Lines:
    x = results["jaxreplay"]
    yield env, f"`{setting}`", f"{x['steps']:,}", size(x["bytes"]), f"{x['reached']:.3g}"


def _saving(workload: str, call: str, work: str, results: Results) -> Lines:
    if work == "checkpoint":
        names = {"jaxreplay": f"`{call}`", "background": "`save` in the background"}
        for case, name in (names | {"Orbax": f"Orbax's {call}"}).items():
            if x := results.get(case):
                time = duration(x["us"])
                time += (
                    f", blocking for {duration(x['blocked_us'])}" if case == "background" else ""
                )
                state, peak = f"{workload}, {size(x['bytes'])}", f"{x['peak'] / x['bytes']:.0%}"
                yield state, name, time, f"{x['ratio']:.2f}", peak


def _saving_images(workload: str, call: str, work: str, results: Results) -> Lines:
    for peer in list(results)[1:]:
        yield f"`{call}`", _time(results, "jaxreplay"), peer, _speed(results, "jaxreplay", peer)


def _saving_by_envs(workload: str, call: str, work: str, results: Results) -> Lines:
    if work == "checkpoint, by envs":
        for envs, x in results.items():
            yield f"`{call}`", envs, duration(x["us"])


def _columns(data: str, episodes: str, work: str, results: Results) -> Lines:
    for envs, x in results.items():
        yield f"{data}, {episodes}", work, f"{int(envs):,}", duration(x["us"])


def _files(data: str, task: str, work: str, results: Results) -> Lines:
    x = results["jaxreplay"]
    speed = f"{results['decoding alone']['ratio']:.0%}" if "decoding alone" in results else ""
    yield f"{data}, {task}", size(x["bytes"]), duration(x["us"]), speed, size(x["peak"])


def _robot_batches(data: str, task: str, work: str, results: Results) -> Lines:
    for name, x in results.items():
        yield name, f"{1e6 / x['us']:.2f}", "" if name == "jaxreplay" else spread(x)


def _robot_scale(data: str, version: str, work: str, results: Results) -> Lines:
    x = results["jaxreplay"]
    dataset = f"{data} {version}, {x['rows']:,} rows in {x['videos']:,} videos"
    yield dataset, duration(x["us"]), size(x["peak"]), str(x["open_files"])


def _sizes(workload: str, setting: str, work: str, results: Results) -> Lines:
    yield setting, *(size(x["bytes"]) for x in results.values())


def _memory(workload: str, task: str, work: str, results: Results) -> Lines:
    x = results["jaxreplay"]
    frames = x["bytes"] / x["steps"] / 84**2
    yield f"{x['steps']:,}", size(x["bytes"]), f"{frames:.2f}", size(x["peak"] - x["bytes"])


def _inspection(steps: str, call: str, work: str, results: Results) -> Lines:
    if work == "later calls":
        x = results["jaxreplay"]
        yield f"`{call}`", duration(x["us"]), duration(x["cpu_us"])


def _devices(workload: str, task: str, work: str, results: Results) -> Lines:
    if work == "cycle, by devices":
        for count, x in results.items():
            yield count, duration(x["us"]), spread(x)


def _agreement(workload: str, what: str, work: str, results: Results) -> Lines:
    for peer, x in results.items():
        yield peer, what, f"{x['rows']:,}", f"{x['differ']:,}", f"{x['largest']:.1e}"


def _table(suites: str, lines: Callable[..., Lines], header: str = "") -> Table:
    return Table(tuple(suites.split()), lines, tuple(header.split(" | ")) if header else ())


TABLES = {
    "training": _table("small-network r2d2 start", _training),
    "speed": Table(CYCLE_SUITES, _cycles),
    "host-peers": _table(
        "host-peers", _host_peers, "Cycle | Library | Speed over it | With its transfer counted"
    ),
    "growth": _table("growth", _growth),
    "compile": _table("compile", _compile),
    "updates": _table(
        "td3 dqn fasttd3", _updates, "Learner | On a ready batch | With jaxreplay | With flashbax"
    ),
    "round": _table("round", _round),
    "hiding": _table("hiding", _hiding, "Cycle | Time | Time over the first row's"),
    "hiding-growth": _table("hiding", _hiding_growth, "Cycle | Slowdown at 10 times the capacity"),
    "windows": _table(
        "windows", _windows, "Batch | Call | Time | Speed over NumPy | With its transfer counted"
    ),
    "archive": _table("archive", _archive, "`keep` | Sampler | Records | Time of a cycle"),
    "replay": _table("replay", _replay),
    "folder": _table("folder", _folder),
    "folder-batches": _table(
        "folder",
        _folder_batches,
        "Work | Folder | Bytes read | TorchRL's `LazyMemmapStorage` | In memory",
    ),
    "flushing": _table(
        "folder", _flushing, "Call | Calls a second | With flushing held off | Ratio of the times"
    ),
    "collecting": _table("collect pixels", _collecting),
    "policy-jit": _table(
        "policy-jit", _policy_jit, "Policy | Compiled by | Steps in a call | Speed over `jit=True`"
    ),
    "ray": _table("ray", _ray),
    "ray-intake": _table(
        "ray",
        _ray_intake,
        "Envs | Steps a second | Observations a second | The learner's CPU time for a step",
    ),
    "rollout": _table(
        "rollout",
        _rollout,
        "Envs | Steps in a call | A step of all envs | Speed over `add` | Speed over `extend`",
    ),
    "compression": _table("compression", _compression, "Work | Plain | Compressed | Ratio"),
    "compression-ratios": _table(
        "compression-ratios", _ratios, "Env | Ratio reached | 1,000,000 steps | Times smaller"
    ),
    "compression-million": _table(
        "compression-million", _million, "Env | Setting | Steps stored | State | Ratio reached"
    ),
    "saving": _table(
        "saving", _saving, "State | Call | Time | Time over Orbax's | Peak memory above the state"
    ),
    "saving-images": _table("saving-images", _saving_images, "Call | Time | Peer | Speed over it"),
    "saving-by-envs": _table("saving", _saving_by_envs, "Call | Buffer | Time"),
    "datasets": _table("datasets", _columns, "Data | Work | Envs | Time for each step"),
    "dataset-files": _table(
        "dataset-frames dataset-videos dataset-long-videos",
        _files,
        "Data | State | Time | Speed over decoding alone | Peak memory above the state",
    ),
    "robot-batches": _table(
        "robot-batches", _robot_batches, "Loader | Batches a second | jaxreplay's speed over it"
    ),
    "robot-scale": _table(
        "robot-scale", _robot_scale, "Dataset | Time to load | Peak memory | Most open files"
    ),
    "sizes": _table("sizes", _sizes, "1,000,000 Atari steps | Memory"),
    "memory": _table(
        "memory", _memory, "Steps stored | State | Frames a step | Peak memory above the state"
    ),
    "inspection": _table("inspection", _inspection, "Call | Time once compiled | CPU time"),
    "devices": _table("devices", _devices, "Devices | Time of a cycle | Time over one device's"),
    "agreement": _table(
        "agreement", _agreement, "Library | Compared | Values | That differ | Largest difference"
    ),
}


class Headline(NamedTuple):
    """A row of the README: the range of our speed over flashbax's, over these benchmarks."""

    label: str
    work: str
    tasks: tuple[str, ...] = ()
    ours: str = "jaxreplay"
    peer: str = "flashbax"
    compare: Callable[[Results, str, str], float] = speed_over


HEADLINE_SUITES = ("small-network", *CYCLE_SUITES, "replay", "pixels")
HEADLINES = [
    Headline(
        "Adding and sampling 3-step transitions, beside a small network in one `scan`",
        "whole update",
        ("3-step",),
        compare=cost_over,
    ),
    Headline(
        "The same with priorities", "whole update", ("prioritized 3-step",), compare=cost_over
    ),
    Headline("Adding and sampling 3-step transitions, alone in `scan`", "cycle", ("3-step",)),
    Headline("The same with priorities", "cycle", ("prioritized 3-step",)),
    Headline("Adding and sampling sequences", "cycle", ("sequences",)),
    Headline("Adding and sampling plain records", "cycle", ("plain records",)),
    Headline("Adding and sampling 3-step transitions, called from Python", "eager", ("3-step",)),
    Headline("The same through `rp.Replay`, on small records", "Replay loop", ours="Replay"),
    Headline("Adding alone, without priorities", "add"),
    Headline(
        "Collecting and storing Atari stacks from the host, with `fill`",
        "collect",
        ours="fill",
        peer="flashbax loop",
    ),
]
