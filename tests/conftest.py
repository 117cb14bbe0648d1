"""Fixtures that all tests share."""

import gc
import logging
import os

import pytest
import torch
from tabular import use_interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are defined
torch.set_num_threads(1)
# pytest adds its handlers to loggers that do not propagate, and with a handler on this one
# torch.export records a stack trace for each tensor. Without one it logs nothing.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").handlers.clear()


def pytest_sessionfinish():
    gc.unfreeze()  # otherwise Triton reports its frozen objects as leaks


@pytest.fixture(autouse=True, scope="module")
def freeze_imported_objects():
    """Exclude the libraries' objects from GC, since each full collection takes 0.4 s on them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["numba", "triton"])
def device(request, monkeypatch):
    """The device of each search back end. Without a GPU, Triton's interpreter runs on the CPU."""
    if request.param == "numba":
        return torch.device("cpu")
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return torch.device("cuda")
    use_interpreter(monkeypatch)
    return torch.device("cpu")


@pytest.fixture
def interpreted(request, device):
    """Whether the test runs in Triton's interpreter, which needs small cases."""
    return request.node.callspec.params["device"] == "triton" and device.type == "cpu"


@pytest.fixture
def cores(monkeypatch):
    """A function that sets the number of cores that lzapp detects."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    yield torch.set_num_threads
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    """Run each test in an empty working directory, which also holds its Minari datasets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
