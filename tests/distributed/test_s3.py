"""Sweeps in an object store: an S3 server of our own, on loopback."""

import json

import boto3
import pytest

from raydialog.errors import InputError
from raydialog.storage import Location
from raydialog.sweeps import lock as claims
from tests.distributed.running import TUNE, Undisturbed, write_config


@pytest.fixture
def bucket(aws):
    """Gives a URI."""
    boto3.client("s3", endpoint_url=f"http://{aws}").create_bucket(Bucket="ours")
    return f"s3://ours/{{}}?region=us-east-1&scheme=http&endpoint_override={aws}".format


@pytest.mark.slow
def test_a_sweep_writes_to_s3_and_resumes_from_it(bucket, start, tmp_path, dialogues):
    command = (*TUNE, write_config(tmp_path, dialogues), "--out", bucket("sweep"))
    start(*command, "actors.samplers=0").finish()
    output = start(*command, "train.epochs=3", "actors.samplers=1").finish()
    assert "epoch 3" in output and "epoch 1" not in output
    assert f"Best model: {bucket('sweep/seed=0/model')}" in output

    out = Location.of(bucket("sweep"))
    Undisturbed(tmp_path / "alone", dialogues, train__epochs=3).check(out, "seed=0")
    assert len((out / "seed=0" / "checkpoints").names()) == 2
    assert len((out / "seed=0" / "result.json").read().splitlines()) == 3
    [state] = (name for name in out.names() if name.startswith("experiment_state"))
    assert b"not-to-be-saved" not in (out / state).read()
    assert "tuner.pkl" not in out.names()


def test_a_live_driver_keeps_its_bucket_and_a_dead_one_does_not(bucket, monkeypatch):
    monkeypatch.setattr(claims, "_BEAT_SECONDS", 0.4)
    out = Location.of(bucket("claimed"))
    (out / claims.CLAIM).write(
        b"f" * 32  # A driver that was killed.
    )
    with claims.claimed(out) as mark:
        with pytest.raises(InputError, match="another sweep is running"), claims.claimed(out):
            pass
        assert claims.is_shared(out, mark)
    assert not (out / claims.CLAIM).exists()


def test_a_node_that_may_only_read_the_bucket_says_so(bucket, aws):
    out, mark = Location.of(bucket("sweep")), "f" * 32
    (out / claims.CLAIM).write(mark.encode())
    assert claims.why_unusable(out, mark) is None and out.names() == [claims.CLAIM]
    rule = {"Effect": "Deny", "Principal": "*", "Action": "s3:PutObject"}
    policy = {"Version": "2012-10-17", "Statement": [rule | {"Resource": "arn:aws:s3:::ours/*"}]}
    s3 = boto3.client("s3", endpoint_url=f"http://{aws}")
    s3.put_bucket_policy(Bucket="ours", Policy=json.dumps(policy))
    assert claims.why_unusable(out, mark).startswith(f"can't write to {out}: ")


def test_a_bucket_that_does_not_exist_is_one_line(bucket):
    nowhere = Location.of(bucket("sweep").replace("ours", "missing"))
    with pytest.raises(InputError, match="can't be written to"), claims.claimed(nowhere):
        pass
