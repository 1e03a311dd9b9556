"""The face detector's weights, loaded when a whole face first appears. Mouth crops never need them."""

import hashlib
import io
import threading
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import torch
from torch import nn

from lipspline.data.storage.outputs import atomic_write
from lipspline.errors import InputError

WEIGHTS_URLS = (
    "https://huggingface.co/kornia/yunet/resolve/main/yunet_final.pth",
    "https://github.com/kornia/data/raw/main/yunet_final.pth",
)
WEIGHTS_SHA256 = "ee0a3035c5cbfc9484a31332223c9fd9c0ddcdb7c46b6a19e558ed393b6f2c67"
DOWNLOAD_TIMEOUT_SECONDS = 9.0  # For all addresses together.
_MAX_DOWNLOAD_BYTES = 1 << 20  # The file has 0.4 MB.
_REMEDY = f"fetch {WEIGHTS_URLS[-1]} and name it with --detector"


class DetectorUnavailableError(InputError):
    """The face detector's weights could not be obtained. This is not the fault of a clip."""


class LazyDetector:
    """Loads the detector on first use, from the file `path` or else from torch's download cache."""

    def __init__(self, path: str | Path | None) -> None:
        self._path = path
        self._outcome: nn.Module | DetectorUnavailableError | None = None

    @property
    def is_loaded(self) -> bool:
        return self._outcome is not None

    def load(self) -> nn.Module | DetectorUnavailableError:
        """Return the detector on the CPU, or the reason why there is none. A failure is not retried."""
        if self._outcome is None:
            try:
                self._outcome = _load_detector(self._path)
            except DetectorUnavailableError as error:
                self._outcome = error
        return self._outcome


def _load_detector(path: str | Path | None) -> nn.Module:
    source = io.BytesIO(_fetch_weights()) if path is None else path
    from lipspline.vision.faces import LandmarkDetector  # Importing kornia takes a second.

    try:
        return LandmarkDetector(torch.load(source, "cpu", weights_only=True))
    except Exception as error:  # The unpickler raises many types.
        cause = f"the face detector's weights cannot be read from {path}; {_REMEDY}"
        raise DetectorUnavailableError(cause) from error


def _fetch_weights() -> bytes:
    """Return the verified weights from the cache that kornia also uses, downloading them if necessary."""
    path = Path(torch.hub.get_dir(), "checkpoints", "yunet_final.pth")
    with suppress(OSError):
        if _has_checksum(content := path.read_bytes()):
            return content
    downloads: list[bytes] = []
    # A socket's timeout covers neither name resolution nor a slow transfer, so the deadline is on a thread.
    thread = threading.Thread(target=_download_weights, args=(downloads,), daemon=True)
    thread.start()
    thread.join(DOWNLOAD_TIMEOUT_SECONDS)
    for content in filter(_has_checksum, downloads):
        with suppress(InputError, OSError), atomic_write(path) as temporary:  # The cache may be read-only.
            temporary.write_bytes(content)
        return content
    cause = "were downloaded with a wrong checksum" if downloads else "could not be downloaded"
    raise DetectorUnavailableError(f"the face detector's weights {cause}; {_REMEDY}")


def _download_weights(downloads: list[bytes]) -> None:
    for url in WEIGHTS_URLS:
        timeout = DOWNLOAD_TIMEOUT_SECONDS / len(WEIGHTS_URLS)
        with suppress(OSError, HTTPException), urlopen(url, timeout=timeout) as response:
            downloads.append(response.read(_MAX_DOWNLOAD_BYTES))
            if _has_checksum(downloads[-1]):
                return


def _has_checksum(content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == WEIGHTS_SHA256
