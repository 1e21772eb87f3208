import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from raydialog.data.corpora.catalogue import DOWNLOADS, Download, Remote, fetch
from raydialog.errors import InputError

FILES = {
    f"{split}/dialogues_001.json": json.dumps([{"turns": ["hi", split]}]).encode()
    for split in ("train", "dev", "test")
}
LAST = "test/dialogues_001.json"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path[1:]
        self.server.requests.append(name)
        fault, body = self.server.fault if name == LAST else None, FILES[name]
        self.send_response(404 if fault == "missing" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write({"cut": body[:5], "other": body[::-1]}.get(fault, body))

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a tiny corpus on loopback, in place of every real download."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.fault = [], None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        files = {
            name: Remote(
                f"http://127.0.0.1:{server.server_port}/{name}", hashlib.sha256(body).hexdigest()
            )
            for name, body in FILES.items()
        }
        for name, download in list(DOWNLOADS.items()):
            monkeypatch.setitem(DOWNLOADS, name, Download(files, download.terms))
        monkeypatch.setenv("RAYDIALOG_DATA", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_multiwoz_is_fetched_once_on_first_use(server, pairs_in, tmp_path):
    assert pairs_in("multiwoz")["valid"] == pairs_in("multiwoz")["valid"] == [("hi", "dev")]
    assert fetch("multiwoz") == tmp_path / "multiwoz-2.0"
    assert server.requests == list(FILES)


@pytest.mark.parametrize(
    ("fault", "message"), [("cut", "couldn't download"), ("missing", "404"), ("other", "hash")]
)
def test_a_broken_download_leaves_no_corpus_and_resumes(server, tmp_path, fault, message):
    server.fault = fault
    with pytest.raises(InputError, match=message):
        fetch("multiwoz-2.2")
    assert not (tmp_path / "multiwoz-2.2").exists()
    kept = {path.read_bytes() for path in tmp_path.glob("*/**/*") if path.is_file()}
    assert kept == set(FILES.values()) - {FILES[LAST]}
    server.fault = None
    assert (fetch("multiwoz-2.2") / LAST).read_bytes() == FILES[LAST]
    assert server.requests == [*FILES, LAST]


def test_a_terminal_gets_a_progress_bar(server, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    fetch("multiwoz-2.2")
    assert "100%" in capsys.readouterr().err


def test_fetching_again_mends_a_damaged_file(server):
    path = fetch("multiwoz-2.2") / LAST
    path.write_text("[")
    fetch("multiwoz-2.2")
    assert path.read_bytes() == FILES[LAST]


def test_frames_is_fetched_only_with_its_licence_accepted(server, pairs_in):
    for unasked in (fetch, pairs_in):
        with pytest.raises(InputError, match="--accept-licence"):
            unasked("frames")
    assert not server.requests
    assert (fetch("frames", accept_licence=True) / LAST).exists()


def test_the_recorded_hash_is_that_of_real_frames(real_data):
    found = hashlib.sha256((real_data / "frames/frames.zip").read_bytes()).hexdigest()
    assert DOWNLOADS["frames"].files["frames.zip"].sha256 == found


@pytest.mark.parametrize("is_there", [False, True])
def test_a_file_may_be_checked_by_its_git_hash(server, tmp_path, monkeypatch, is_there):
    url, file = DOWNLOADS["frames"].files[LAST].url, tmp_path / "frames" / LAST
    blob = hashlib.sha1(b"blob %d\0" % len(FILES[LAST]) + FILES[LAST]).hexdigest()
    monkeypatch.setitem(DOWNLOADS, "frames", Download({LAST: Remote(url, git_blob=blob)}))
    if is_there:
        file.parent.mkdir(parents=True)
        file.write_text("damaged")
    server.fault = "other"
    with pytest.raises(InputError, match=LAST):
        fetch("frames")
    server.fault = None
    fetch("frames")
    assert file.read_bytes() == FILES[LAST]
