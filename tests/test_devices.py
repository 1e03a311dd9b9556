"""The choice of a device, with torch's answers about the GPUs mocked."""

import pytest
import torch

from lipspline import InputError, devices


@pytest.fixture
def mock_gpus(monkeypatch):
    def mock(capability=(9, 0), current_index=0):
        answers = {
            "is_available": True,
            "device_count": 2,
            "current_device": current_index,
            "get_device_capability": capability,
            "get_device_name": "GTX",
            "get_arch_list": ["sm_75", "sm_86", "sm_90a", "compute_120"],
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    for name in ("_is_supported", "_warn_once"):  # without their caches
        monkeypatch.setattr(devices, name, getattr(devices, name).__wrapped__)
    return mock


@pytest.mark.parametrize(
    ("capability", "expected"), [((6, 1), "cpu"), ((8, 9), "cuda"), ((10, 0), "cpu"), ((12, 1), "cuda")]
)
def test_unsupported_gpu_is_not_chosen(capability, expected, mock_gpus, caplog):
    mock_gpus(capability)
    assert devices.choose_device().type == expected
    assert len(caplog.messages) == (expected == "cpu")
    if expected == "cpu":
        with pytest.raises(InputError, match="does not support the GTX"):
            devices.choose_device("cuda")


@pytest.mark.parametrize("requested", [None, "cuda"])
def test_each_caller_gets_the_index_of_its_current_gpu(requested, mock_gpus):
    for index in (1, 0):
        mock_gpus(current_index=index)
        assert devices.choose_device(requested) == torch.device("cuda", index)
