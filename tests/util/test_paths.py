from pathlib import Path

import pytest

from replay.util.folders import Folder, open_folder
from replay.util.paths import local_path, path_or_url


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("~/ck", "/home/someone/ck"),
        (Path("~/ck"), "/home/someone/ck"),
        (b"~/ck", "/home/someone/ck"),
        ("a/~/100%20", "a/~/100%20"),
        ("file:///data/ck", "/data/ck"),
        ("file://localhost/data/ck", "/data/ck"),
        (Path("/data/my run").as_uri(), "/data/my run"),
        (Path("file:///data/ck"), "/data/ck"),
        ("s3://bucket/~/x", "s3://bucket/~/x"),
        (Path("s3://bucket/x"), "s3://bucket/x"),
        (Path("c:/data"), "c:/data"),
    ],
)
def test_a_path_means_what_it_does_elsewhere(given, meant, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert path_or_url(given) == meant


@pytest.mark.parametrize("url", ["gs://bucket/x", Path("gs://bucket/x")])
def test_a_url_is_refused_where_a_local_path_is_needed(url):
    with pytest.raises(ValueError, match=r"storage_dir must be on a local disk.*gs://bucket/x"):
        local_path(url, "storage_dir")


def test_an_open_folder_is_used_as_it_is():
    folder = Folder("anywhere")
    assert open_folder(folder) is folder


@pytest.mark.parametrize("name", ["~", "s3:"])
def test_a_folder_with_an_odd_name_can_be_reached_and_passed_on(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert local_path(local_path(f"./{name}/x")) == tmp_path / name / "x"
