"""What a command leaves on the terminal as it ends."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.distributed.running import RAYDIALOG
from tests.tiny_pretrained import save_tiny


def test_a_chat_ends_without_a_librarys_report_of_leaks(tmp_path):
    command = [*RAYDIALOG, "chat", save_tiny(tmp_path, "gpt2")]
    done = subprocess.run(command, input="w1\n", capture_output=True, text=True, check=True)
    assert done.stdout and "leaked" not in done.stderr


def list_configs(stdout, is_unbuffered):
    environment = os.environ | {"PYTHONUNBUFFERED": "1" if is_unbuffered else ""}
    command = [*RAYDIALOG, "configs"]
    process = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=environment)
    return process.returncode, process.stderr.decode()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("is_unbuffered", [False, True])
def test_output_to_a_full_disk_is_a_one_line_error(is_unbuffered):
    expected = "error: can't write to standard output: No space left on device\n"
    with Path("/dev/full").open("wb") as full_disk:
        assert list_configs(full_disk, is_unbuffered) == (1, expected)


@pytest.mark.parametrize("is_unbuffered", [False, True])
def test_output_to_a_closed_pipe_prints_no_error(is_unbuffered):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "wb") as pipe:
        assert list_configs(pipe, is_unbuffered) == (1, "")
