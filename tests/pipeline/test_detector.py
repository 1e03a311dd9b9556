"""The download of the face detector's weights, from a loopback server."""

import hashlib
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from kornia.models.yunet import YuNet

from lipspline.pipeline import detector


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Points the download at paths of a server that has random weights at /good. Returns their cache file."""
    torch.save(YuNet("test", pretrained=False).state_dict(), tmp_path / "weights")
    content = (tmp_path / "weights").read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if self.path == "/missing" else 200)
            self.end_headers()
            with suppress(OSError):
                for _ in range(100 if self.path == "/slow" else 0):
                    self.wfile.write(b"x")
                    time.sleep(0.02)
                self.wfile.write(content if self.path == "/good" else content[::-1])

        def log_message(self, *_):
            pass

    def set_paths(*paths):
        urls = [f"http://127.0.0.1:{server.server_port}/{path}" for path in paths]
        monkeypatch.setattr(detector, "WEIGHTS_URLS", urls)
        return tmp_path / "hub/checkpoints/yunet_final.pth"

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(detector, "WEIGHTS_SHA256", hashlib.sha256(content).hexdigest())
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield set_paths
        server.shutdown()


def test_verified_download_replaces_a_damaged_cache_and_is_reused(serve):
    cache_path = serve("missing", "corrupt", "good")
    cache_path.parent.mkdir(parents=True)
    cache_path.write_text("damaged")
    assert isinstance(detector.LazyDetector(None).load(), torch.nn.Module)
    serve("missing")
    assert isinstance(detector.LazyDetector(None).load(), torch.nn.Module)


@pytest.mark.parametrize(
    ("path", "cause"), [("corrupt", "wrong checksum"), ("slow", "could not be downloaded")]
)
def test_failed_download_names_the_remedy_and_caches_nothing(serve, monkeypatch, path, cause):
    cache_path = serve(path)
    if path == "slow":
        monkeypatch.setattr(detector, "DOWNLOAD_TIMEOUT_SECONDS", 0.3)
    error = detector.LazyDetector(None).load()
    assert cause in str(error) and "--detector" in str(error) and not cache_path.exists()
