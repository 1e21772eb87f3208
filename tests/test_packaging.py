"""An installed copy has all that it needs outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def install(source, site):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site]
    subprocess.run([*pip, source], check=True)


def test_a_wheel_trains_the_demo_and_writes_its_report(tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    work.mkdir()
    install(ROOT, site)
    script = (
        "import raydialog\n"
        "quick = ['actors.samplers=0', 'train.max_steps=2', 'reward.kind=overlap']\n"
        "print(raydialog.__file__, raydialog.train('demo', quick).summary)"
    )
    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=work, env=environment)
    assert printed.decode().startswith(str(site))
    assert "synthetic" in printed.decode()
    assert (work / "runs" / "demo-train" / "report" / "index.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_read_only_install_runs_the_demo_for_a_user_with_no_name_or_home(source, tmp_path):
    site, work, home = (tmp_path / name for name in ("site", "work", "home"))
    stranger = ["unshare", "--map-user=54321", "--map-group=54321"]  # Unlike root, it obeys modes.
    if not shutil.which("unshare") or subprocess.run([*stranger, "true"]).returncode:
        pytest.skip("this system gives users no namespaces")
    if source == "wheel":  # By way of the source archive.
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    install(next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}", site)
    work.mkdir()
    home.mkdir()
    subprocess.run(["chmod", "-R", "a-w", site, home], check=True)

    given = {"PATH": os.environ["PATH"], "PYTHONPATH": site, "HOME": home}
    with_no_cache = [sys.executable, "-c", "import raydialog.policies.recurrent.seq2seq"]
    subprocess.run([*stranger, *with_no_cache], cwd=work, env=given, check=True)
    given["RAYDIALOG_CACHE"] = work
    demo = [site / "bin" / "raydialog", "tune", "booking", "seed=0", "train.max_steps=4"]
    demo += ["loss.pretrain_epochs=0"]
    printed = subprocess.check_output([*stranger, *demo], cwd=work, env=given, text=True)
    assert "Best model" in printed and (work / "runs/booking/report/index.html").exists()
    assert list(work.glob("kernels/*/*.nbc")) and not list(site.rglob("*.nbc"))
