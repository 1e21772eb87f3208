"""A write to an object store is atomic. The S3 server is a mock, on loopback."""

import os
import signal
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import boto3
import pytest

from raydialog.storage import Location


@pytest.fixture
def old_object(aws):
    boto3.client("s3", endpoint_url=f"http://{aws}").create_bucket(Bucket="ours")
    location = Location.of(f"s3://ours/old?region=us-east-1&scheme=http&endpoint_override={aws}")
    location.write(b"old")
    return location


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
def test_a_source_that_fails_halfway_leaves_the_old_object(old_object, monkeypatch, error_type):
    def read_one_chunk(_):
        yield b"ne"
        raise error_type

    monkeypatch.setattr(Location, "pieces", read_one_chunk)
    with pytest.raises(error_type):
        replace(old_object, path="ours/source").copy_to(old_object)
    assert old_object.read() == b"old"


def test_a_missing_source_leaves_the_old_object(old_object, tmp_path):
    with pytest.raises(FileNotFoundError):
        Location.of(tmp_path / "missing").copy_to(old_object)
    assert old_object.read() == b"old"


def test_a_rejected_part_leaves_the_old_object(old_object, monkeypatch):
    from moto.s3.exceptions import AccessForbidden
    from moto.s3.models import S3Backend

    upload_part = S3Backend.upload_part

    def reject_second_part(backend, bucket, upload_id, part_number, *arguments, **options):
        if part_number == 2:
            raise AccessForbidden("rejected")
        return upload_part(backend, bucket, upload_id, part_number, *arguments, **options)

    monkeypatch.setattr(S3Backend, "upload_part", reject_second_part)
    with pytest.raises(OSError):
        old_object.write(bytes(11 << 20))  # A part has 10 MiB.
    assert old_object.read() == b"old"


def test_ctrl_c_while_the_stream_is_open_commits_no_prefix(old_object):
    @contextmanager
    def open_and_interrupt(*arguments, **options):
        with old_object.filesystem.open_output_stream(*arguments, **options) as stream:
            os.kill(os.getpid(), signal.SIGINT)
            yield stream

    filesystem = SimpleNamespace(open_output_stream=open_and_interrupt)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            replace(old_object, filesystem=filesystem).write(b"new")
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert old_object.read() in (b"old", b"new")


@pytest.mark.parametrize("content", [b"", b"new"])
def test_a_copy_replaces_the_object(old_object, tmp_path, content):
    (source := Location.of(tmp_path / "source")).write(content)
    source.copy_to(remote_source := replace(old_object, path="ours/source"))
    remote_source.copy_to(old_object)
    assert old_object.read() == content
