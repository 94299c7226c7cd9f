"""A checkpoint can be at any path or URL, and can be loaded while it is saved over."""

import errno
import os
import re
import stat
import uuid
from pathlib import Path

import pytest

import jaxreplay as rp
from jaxreplay.io.checkpoints import folder as folders
from jaxreplay.io.checkpoints.folder import open_folder
from tests.io.scene import assert_same, contents, make, played

BUFFER = make()


def sizes_at(path):
    return BUFFER.sizes(rp.load(path)[1]).tolist()


@pytest.fixture(params=["url", "folder"])
def place(request, tmp_path, monkeypatch):
    """A bucket's stand-in, or a folder on a file system that cannot sync one."""
    if request.param == "url":
        return f"memory://{uuid.uuid4()}/run"
    sync = os.fsync

    def fsync(handle):
        if stat.S_ISDIR(os.fstat(handle).st_mode):
            raise OSError(errno.EINVAL, "not for a folder")
        sync(handle)

    monkeypatch.setattr(os, "fsync", fsync)
    return tmp_path / "run"


@pytest.mark.parametrize("name", ["CORP\\me", "12:", "a|b %20#?", "\udcff"], ids=ascii)
def test_any_name_of_a_folder(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    rp.save(f"{name}/run", BUFFER, played(BUFFER, (1, 2)))
    assert sizes_at(f"{name}/run") == [1, 2]
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(
    "url", ["made_up://bucket/run", "a+b.c-d://run", "cache::nope://run", "runs/nope://run"]
)
def test_a_url_is_never_taken_for_a_local_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="cannot use the path"):
        rp.save(url, BUFFER, played(BUFFER))
    with pytest.raises(ValueError, match="cannot use the path"):
        rp.load(url)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("scheme", ["gs", "s3", "gcs_grpc", "memory", "made_up"])
def test_a_url_goes_to_tensorstore_unless_a_path_has_spoilt_it(monkeypatch, scheme):
    monkeypatch.setattr(folders, "CheckpointFolder", lambda name, url: url)  # Nothing is opened.
    assert open_folder("save", f"{scheme}://bucket/run") == f"{scheme}://bucket/run/"
    with pytest.raises(ValueError, match="lost a slash"):
        open_folder("save", Path(f"{scheme}://bucket/run"))


def test_a_file_url_is_the_folder(tmp_path):
    rp.save((tmp_path / "my run").as_uri(), BUFFER, played(BUFFER, (1, 2)))
    assert sizes_at(tmp_path / "my run") == [1, 2]
    with pytest.raises(ValueError, match="must name a plain folder"):
        rp.load(f"{tmp_path.as_uri()}/|ocdbt:")


def test_saving_over_a_checkpoint_and_over_what_a_killed_save_left(place):
    folder = open_folder("test", place)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        rp.load(place)
    folder.write("data-0123456789abcdef/part-0-0/leaf_1/c/0", "left")
    rp.save(place, BUFFER, played(BUFFER, (1, 2)))
    rp.save(f"{place}/", BUFFER, state := played(BUFFER), background=True)
    assert_same(contents(*rp.load(place)), contents(BUFFER, state))
    assert len(folder.names()) == 2


def test_something_else_is_not_saved_over_and_a_neighbour_is_not_touched(place):
    open_folder("test", place).write("notes/mine.txt", "mine")
    with pytest.raises(FileExistsError, match="holds 'notes'"):
        rp.save(place, BUFFER, played(BUFFER))
    rp.save(str(place)[:-1], BUFFER, played(BUFFER))
    assert open_folder("test", place).names() == {"notes"}


def test_a_load_that_a_save_overtakes_starts_again(place, monkeypatch):
    tensorstore, saves, replaced = folders.tensorstore(), [(2, 2), (3, 3)], set()
    open_array = tensorstore.open

    def overtaken(spec, *, kvstore, **options):
        """Saves again just as a load opens its first array."""
        data = re.search(r"data-\w+", kvstore.path)[0]
        if spec.get("open") and saves and data not in replaced:
            replaced.add(data)
            rp.save(place, BUFFER, played(BUFFER, saves.pop(0)))
        return open_array(spec, kvstore=kvstore, **options)

    rp.save(place, BUFFER, played(BUFFER, (1, 1)))
    monkeypatch.setattr(tensorstore, "open", overtaken)
    assert sizes_at(place) == [3, 3]
    saves += [(4, 4)] * 5
    with pytest.raises(OSError, match="replaced by another save each of the 5 times"):
        rp.load(place)


def test_a_save_that_fails_keeps_the_checkpoint_and_leaves_no_data(place, monkeypatch):
    def refused(*_):
        raise OSError("no room")

    rp.save(place, BUFFER, played(BUFFER, (1, 1)))
    folder = open_folder("test", place)
    before = folder.names(), folder.read("manifest.json")
    monkeypatch.setattr(type(folder), "commit", refused)
    with pytest.raises(OSError, match=r"could not write.*no room"):
        rp.save(place, BUFFER, played(BUFFER, (2, 2)))
    assert (folder.names(), folder.read("manifest.json")) == before
    assert sizes_at(place) == [1, 1]
