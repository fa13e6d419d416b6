"""python -m torchaug_ext verify."""

import json
import os
from pathlib import Path

import pytest
from common import create_exif, encode_image, make_smooth_image
from tqdm import tqdm

from torchaug_ext.__main__ import main

VALID_JPEG = encode_image(make_smooth_image(), quality=95)


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(tqdm, "monitor_interval", 0)  # its thread would outlive the test
    (directory := tmp_path / "class").mkdir()
    (directory / "cycle").symlink_to(tmp_path)
    for name, contents in {
        "regular.JPEG": VALID_JPEG,
        "rotated.jpg": encode_image(make_smooth_image(), exif=create_exif(6)),
        "progressive.jpg": encode_image(make_smooth_image(), progressive=True),
        "hole.jpg": VALID_JPEG[:800] + VALID_JPEG[1000:],
        "labels.txt": b"not an image",
    }.items():
        (directory / name).write_bytes(contents)
    return directory


def test_json_report_lists_each_category_and_fails(dataset, capsys):
    (dataset / "half.jpg").write_bytes(VALID_JPEG[:1000])
    (dataset / "empty.png").touch()
    (dataset / "dangling.jpg").symlink_to("missing.jpg")
    os.mkfifo(dataset / "pipe.jpg")
    with pytest.raises(SystemExit) as raised:
        main(["verify", str(dataset.parent), "--json"])
    output = capsys.readouterr()
    report = json.loads(output.out)
    assert (raised.value.code, report.pop("file_count")) == (1, 8)
    assert {category: [Path(entry["path"]).stem for entry in entries] for category, entries in report.items()} == {
        "unreadable": ["dangling", "empty", "half", "pipe"],
        "damaged": ["hole"],
        "rotated": ["rotated"],
        "slow": ["hole", "progressive"],
    }
    reasons = ["No such file or directory", "the file is empty", "the file is truncated", "it is not a regular file"]
    assert [entry["reason"] for entry in report["unreadable"]] == reasons
    assert "8/8" in output.err


def test_text_report_of_readable_files_succeeds(dataset, capsys):
    (dataset / os.fsdecode(b"latin\xe9.png")).write_bytes(encode_image(make_smooth_image(), "PNG"))
    main(["verify", str(dataset), "--threads", "1"])
    lines = capsys.readouterr().out.splitlines()
    assert f"  {dataset}/rotated.jpg: orientation 6" in lines
    assert lines[-1] == "5 files: 0 unreadable, 1 damaged, 1 rotated, 3 slow"


@pytest.mark.parametrize(("name", "message"), [("missing", "No such file"), ("", "no image files")])
def test_directory_without_images_is_an_error(tmp_path, name, message):
    with pytest.raises(SystemExit, match=message):
        main(["verify", str(tmp_path / name)])
