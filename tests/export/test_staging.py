"""What a killed or failed export leaves in its output directory."""

import signal
import subprocess
import sys

import pytest

from raydialog import InputError
from raydialog.export.staging import check_is_empty, stage_files

FILE_NAMES = ["README.md", "config.json", "model.safetensors"]
KILLED_EXPORT = f"""
import os, pathlib, signal, sys
from raydialog.export.staging import stage_files

output_directory, move_count = pathlib.Path(sys.argv[1]), int(sys.argv[2])

def kill_before_move(event, arguments):
    if event == "os.rename" and len(list(output_directory.glob("[!.]*"))) == move_count:
        os.kill(os.getpid(), signal.SIGKILL)

with stage_files(output_directory) as directory:
    for name in {FILE_NAMES}:
        (directory / name).write_text("killed")
    sys.addaudithook(kill_before_move)
"""


def run_killed_export(output_directory, move_count):
    command = [sys.executable, "-c", KILLED_EXPORT, output_directory, str(move_count)]
    assert subprocess.run(command).returncode == -signal.SIGKILL


def run_export(output_directory):
    check_is_empty(output_directory)
    with stage_files(output_directory) as directory:
        (directory / "config.json").write_text("new")


def read_files(directory):
    return {file.name: file.is_file() and file.read_text() for file in directory.rglob("*")}


@pytest.mark.parametrize("move_count", [0, 2])
def test_the_next_export_removes_what_a_killed_one_left(tmp_path, move_count):
    (tmp_path / ".gitattributes").write_text("mine")
    run_killed_export(tmp_path, move_count)
    assert not (tmp_path / "config.json").exists()
    run_export(tmp_path)
    assert read_files(tmp_path) == {".gitattributes": "mine", "config.json": "new"}


def test_a_leftover_that_the_user_edited_is_not_removed(tmp_path):
    run_killed_export(tmp_path, 2)
    (tmp_path / "README.md").write_text("my own text")
    with pytest.raises(InputError, match="is not an empty folder"):
        run_export(tmp_path)
    assert (tmp_path / "README.md").read_text() == "my own text"


def test_a_file_that_appears_during_an_export_is_not_overwritten(tmp_path):
    with pytest.raises(InputError, match="is not an empty folder"), stage_files(tmp_path) as staged:
        (staged / "README.md").write_text("new")
        (tmp_path / "README.md").write_text("mine")
    assert read_files(tmp_path) == {"README.md": "mine"}


def test_a_second_export_does_not_disturb_a_running_one(tmp_path):
    with stage_files(tmp_path) as directory:
        (directory / "config.json").write_text("first")
        with pytest.raises(InputError, match="another export is writing"):
            run_export(tmp_path)
    assert read_files(tmp_path) == {"config.json": "first"}
