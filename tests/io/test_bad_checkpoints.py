"""Each mistake or accident gets a clear error, and leaves the disk as it was."""

import concurrent.futures
import errno
import json
import os
import resource
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.io.checkpoints import arrays
from jaxreplay.io.checkpoints.folder import open_folder
from tests import helpers
from tests.io.scene import EXAMPLE, edit_manifest, make, on_disk, played


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    buffer = make(sampler=rp.Prioritized())
    rp.save(folder, buffer, played(buffer))
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


def refuses(folder, kind, message, call):
    before = on_disk(folder)
    with pytest.raises(kind, match=message):
        call()
    assert on_disk(folder) == before


def test_a_missing_checkpoint(tmp_path):
    refuses(tmp_path, FileNotFoundError, "no such folder", lambda: rp.load(tmp_path / "nothing"))
    refuses(tmp_path, FileNotFoundError, "has no manifest.json", lambda: rp.load(tmp_path))


@pytest.mark.thorough
@pytest.mark.parametrize("harm", ["remove", "truncate", "flip"])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_harm_to_any_file_is_found(tmp_path, harm, version):
    folder = shutil.copytree(Path(__file__).with_name(f"format-{version}"), tmp_path / "copy")
    files = [x for x in folder.rglob("*") if x.is_file()]
    assert len(files) > 10
    for file in files:
        data = file.read_bytes()
        half = len(data) // 2
        flipped = data[:half] + bytes([data[half] ^ 1]) + data[half + 1 :]
        file.unlink() if harm == "remove" else file.write_bytes(
            data[:half] if harm == "truncate" else flipped
        )
        name = "/".join(file.relative_to(folder).parts[-2:])
        with pytest.raises((ValueError, FileNotFoundError), match=f"(damaged|no ch).*{name}"):
            rp.load(folder)
        file.write_bytes(data)


@pytest.mark.thorough
def test_no_array_or_chunk_of_another_save_passes_for_this_ones(tmp_path):
    buffer = rp.Buffer(4, sampler=rp.Prioritized())
    for name, x in [("ours", 1.0), ("theirs", 11.0)]:
        steps = helpers.episode([x, x + 1, x + 2], [x, x]).replace(action=np.full((2, 1), int(x)))
        rp.save(tmp_path / name, buffer, helpers.filled(buffer, steps, priority=steps.reward))
    (ours,), (theirs,) = (tmp_path.glob(f"{name}/data-*") for name in ("ours", "theirs"))
    own = on_disk(ours)
    differing = [name for name, data in on_disk(theirs).items() if data != own[name]]
    assert {x.parts[0] for x in differing} == {"part-0-0", "sampler-0"} and len(differing) == 5
    for name in differing:
        shutil.copy(theirs / name, ours / name)
        with pytest.raises(ValueError, match=f"damaged.*{name.parts[1]} is not the one that was"):
            rp.load(ours.parent)
        (ours / name).write_bytes(own[name])

    # Nor does another array of the same save.
    shutil.copytree(ours / "part-0-0/leaf_1", ours / "part-0-0/leaf_2", dirs_exist_ok=True)
    with pytest.raises(ValueError, match="leaf_2 is not the one that was saved"):
        rp.load(ours.parent)


def test_no_flipped_byte_in_a_header_changes_what_is_read(tmp_path):
    folder = open_folder("save", tmp_path)
    with arrays.Writer(folder) as writer:
        writer.write("part", {"x": (value := np.arange(24, dtype=np.uint32).reshape(12, 2))})

    def vet(found):
        if found != {"x": (value.shape, value.dtype)}:
            raise ValueError

    header = (path := tmp_path / "part/x/zarr.json").read_bytes()
    for i, byte in enumerate(header):
        path.write_bytes(header[:i] + bytes([byte ^ 1]) + header[i + 1 :])
        try:
            found = arrays.start_reading(folder, "part", ["x"], vet, None)()
        except ValueError:
            continue
        np.testing.assert_array_equal(found["x"], value)


@pytest.mark.thorough
def test_a_damaged_checkpoint_can_be_saved_over(folder):
    (folder / "manifest.json").write_text("{")
    rp.save(folder, make(), played(make(), (1, 2)))
    assert make().sizes(rp.load(folder)[1]).tolist() == [1, 2]
    assert len(list(folder.iterdir())) == 2


def test_a_newer_version_is_neither_read_nor_replaced(folder):
    edit_manifest(folder, lambda m: m.update(version=5))
    refuses(folder, ValueError, "version 5.*Upgrade", lambda: rp.load(folder))
    refuses(folder, ValueError, "version 5", lambda: rp.save(folder, make(), played(make())))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["settings"].update(capacity=10**15), r"steps need [\d,]+ bytes"),
        (lambda m: m["settings"].update(num_envs=10**12), "damaged: envs.* one natural number"),
        (lambda m: m["record"]["leaves"][1].update(shape=[10**6] * 2), "but the device has"),
        (lambda m: m["record"]["leaves"][1].update(shape=[2]), "damaged: the array leaf_1 is"),
        (lambda m: m["record"]["leaves"][1].update(dtype="cheese"), "damaged.*cheese"),
        (lambda m: m["envs"].update(size=[10**9, 7]), "damaged: an env has more steps"),
        (lambda m: m["parts"][0].update(steps=10**12), "damaged: its parts have"),
        (lambda m: m["parts"][0].update(bytes=10**15), "would need 1,000.0 TB"),
        (lambda m: m["parts"][0].update(files={"../../manifest.json": [1, 1]}), "damaged"),
        (lambda m: m["parts"][0].update(name=".."), "damaged"),
        (lambda m: m.update(batch={"shape": [10**9]}), "damaged: envs.* one natural number"),
        (lambda m: m["sampler_leaves"][3].update(shape=[1, 10**15]), "would need"),
        (lambda m: m["sampler_leaves"][3].update(shape=[1, 5]), "damaged: the arrays of data.*r-0"),
        (lambda m: m["sampler_parts"][0].update(envs=1), "damaged: its sampler's parts"),
        (lambda m: m["parts"][0].pop("arrays"), "damaged.*arrays"),
        (lambda m: m.pop("counters"), "damaged.*counters"),
    ],
)
def test_a_manifest_that_cannot_be_true(folder, change, message):
    edit_manifest(folder, change)
    refuses(folder, ValueError, message, lambda: rp.load(folder))


def test_a_header_that_claims_too_much_is_refused_before_it_is_read(folder):
    (header,) = folder.glob("data-*/part-*/frames_0/zarr.json")
    header.write_text(json.dumps(json.loads(header.read_text()) | {"shape": [10**14, 2]}))
    refuses(folder, ValueError, r"frames_0 is uint8 of shape \(10000", lambda: rp.load(folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"action": np.zeros(2, np.int32)},
            r"action was saved as int32 of shape \(\), not.*\(2,\)",
        ),
        ({"reward": np.float16(0)}, "reward was saved as float32 .* not float16"),
        ({"extras": {"y": 0}}, r"extras\['z'\] is missing; .*extras\['y'\] was not saved"),
    ],
)
def test_records_that_differ(folder, change, message):
    refuses(folder, ValueError, message, lambda: rp.load(folder, example=EXAMPLE.replace(**change)))


def test_wide_leaves_are_not_narrowed(folder):
    edit_manifest(folder, lambda m: m["record"]["leaves"][2].update(dtype="float64"))
    refuses(folder, ValueError, "need jax_enable_x64", lambda: rp.load(folder))


def test_wrong_arguments(folder):
    buffer, state = make(), played(make())
    refuses(folder, ValueError, "has 2 envs.* has 3", lambda: rp.load(folder, make(3)))
    refuses(folder, TypeError, "buffer is a State", lambda: rp.load(folder, state))
    refuses(folder, TypeError, "buffer is a State", lambda: rp.save(folder, state, buffer))
    refuses(folder, TypeError, "path is a Buffer", lambda: rp.save(buffer, buffer, state))
    refuses(folder, ValueError, "path or URL", lambda: rp.save("", buffer, state))
    refuses(folder, ValueError, "unsupported URL", lambda: rp.save("nope://x", buffer, state))
    refuses(folder, ValueError, "sampler_state must", lambda: rp.load(folder, sampler_state=True))
    refuses(folder, ValueError, "not 3 envs of 12", lambda: rp.save(folder, make(3), state))
    traced = jax.jit(lambda state: rp.save(folder, buffer, state))
    refuses(folder, TypeError, "outside jit", lambda: traced(state))
    played(buffer, (1,), state)
    refuses(folder, RuntimeError, "donated", lambda: rp.save(folder, buffer, state))


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_target_that_holds_something_else(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for target, message in [(tmp_path, f"holds '{name}'"), (tmp_path / name, "is a file")]:
        save = lambda: rp.save(target, make(), played(make()))  # noqa: B023, E731
        refuses(tmp_path, FileExistsError, message, save)


def test_files_put_beside_a_checkpoint_are_left_alone(folder):
    (folder / "notes.txt").write_text("mine")
    rp.save(folder, make(), played(make(), (1, 2)))
    assert (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("limit", [100, 1000], ids=["in a part", "in the manifest"])
@pytest.mark.parametrize("name", ["checkpoint", "new"])
def test_writes_that_the_system_refuses(folder, limit, name):
    buffer, state, limits = make(), played(make()), resource.getrlimit(resource.RLIMIT_FSIZE)

    def save():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
        try:
            rp.save(folder.parent / name, buffer, state)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    refuses(folder.parent, OSError, "could not write.* too large.* intact one still is", save)


def fill_the_disk(monkeypatch):
    def full(handle):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)


def test_a_full_disk_in_the_background_is_raised_and_warned_of(folder, monkeypatch):
    def save():
        rp.save(folder, make(), played(make()), background=True).result()

    fill_the_disk(monkeypatch)
    with pytest.warns(RuntimeWarning, match="A background save failed"):
        refuses(folder, OSError, "No space left", save)
    assert make().sizes(rp.load(folder, make())[1]).tolist() == [12, 7]


def test_a_background_failure_that_nobody_asked_for_is_raised_by_the_next_call(folder, monkeypatch):
    def save():
        return rp.save(folder, make(), played(make(), (1, 2)), background=True)

    def fail_unnoticed():
        fill_the_disk(monkeypatch)
        with pytest.warns(RuntimeWarning, match="A background save failed"):
            concurrent.futures.wait([save()])

    fail_unnoticed()
    refuses(folder, OSError, "No space left", save)
    refuses(folder, OSError, "latest background save.* failed", lambda: rp.load(folder))
    assert make().sizes(rp.load(folder, make())[1]).tolist() == [12, 7]

    fail_unnoticed()
    monkeypatch.undo()
    assert save().done()
    assert make().sizes(rp.load(folder)[1]).tolist() == [1, 2]
