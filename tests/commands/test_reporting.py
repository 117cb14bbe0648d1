"""Errors, warnings and device fallbacks reach the user with their real cause."""

import warnings

import gymnasium as gym
import numba
import pytest
import torch
import toys
from pytorch_lightning import Callback
from run_helpers import SHORT_RUN_SETTINGS, TINY_RUN_OPTIONS, run_command, run_tiny_fit

import lzapp
from lzapp.kernels.execution import devices
from lzapp.kernels.execution.fallbacks import report_fallback
from lzapp.run import Run, translate_errors

FIT = f"fit --config cartpole {TINY_RUN_OPTIONS} --trainer.max_steps 1"


@pytest.fixture(autouse=True)
def clear_reported_fallbacks():
    report_fallback.cache_clear()


def test_only_allocation_failures_are_reported_as_lack_of_memory():
    with pytest.raises(RuntimeError, match="licence"), translate_errors():
        raise RuntimeError("could not allocate a licence")
    with pytest.raises(lzapp.LzappError, match=r"more memory.*allocate"), translate_errors():
        torch.empty(2**60, dtype=torch.uint8)


def test_gymnasium_warnings_are_shown_once_without_colour_codes(capsys):
    class WarningEnv(toys.Counter):
        def reset(self, seed=None, options=None):
            gym.logger.warn("The sensor is not calibrated.")
            return super().reset(seed=seed)

    lzapp.fit(WarningEnv, data=SHORT_RUN_SETTINGS, trainer={"max_steps": 1})
    assert capsys.readouterr().err == "lzapp: WARN: The sensor is not calibrated.\n"


@pytest.mark.parametrize("stage", ["import", "constructor", "step"])
def test_error_filter_does_not_stop_the_run(stage):
    class StrictEnv(toys.Counter):
        def __init__(self):
            super().__init__()
            if stage == "constructor":
                warnings.filterwarnings("error")

        def step(self, action):
            if stage == "step":
                warnings.simplefilter("error")
            return super().step(action)

    class WarningCallback(Callback):
        def on_train_batch_end(self, *_):
            warnings.warn("deprecated", FutureWarning, stacklevel=1)

    if stage == "import":
        warnings.filterwarnings("error")
    filters = list(warnings.filters)
    result = lzapp.fit(
        StrictEnv, data=SHORT_RUN_SETTINGS, trainer={"callbacks": [WarningCallback()]}
    )
    assert result.metrics[-1]["val/return"] == 6 and warnings.filters == filters


def test_scoped_error_filter_still_raises():
    with translate_errors(), warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        warnings.warn("scoped", stacklevel=1)


@pytest.mark.parametrize(
    ("capability", "architectures", "is_supported"),
    [
        ((6, 1), ["sm_75", "sm_80", "compute_120"], False),
        ((12, 0), ["sm_80", "sm_90a"], False),
        ((8, 0), ["sm_86"], False),
        ((8, 9), ["sm_80", "sm_90"], True),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_cuda_compatibility(capability, architectures, is_supported, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    assert (devices.find_cuda_incompatibility(0) is None) == is_supported


def test_unsupported_gpu_falls_back_under_auto_and_is_refused_by_name(monkeypatch, capsys, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75"])
    with pytest.raises(SystemExit, match=r"cuda cannot be used: .*sm_61.*built for sm_75"):
        run_command(f"{FIT} --trainer.accelerator cuda")
    fit = Run.fit

    def fit_without_mock(self):  # PyTorch's optimisers would call the missing driver
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        fit(self)

    monkeypatch.setattr(Run, "fit", fit_without_mock)
    run_command(f"{FIT} --trainer.accelerator auto")
    assert "1 x cpu" in capsys.readouterr().out
    assert "CUDA falls back to the CPU: CUDA device 0 is sm_61" in caplog.text


def test_triton_without_python_headers_falls_back(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr("importlib.util.find_spec", lambda _: True)
    monkeypatch.setattr("sysconfig.get_paths", lambda: {"include": tmp_path})
    monkeypatch.setattr(devices, "_is_triton_available", devices._is_triton_available.__wrapped__)
    assert not devices.uses_triton(torch.device("cuda")) and "Python.h" in caplog.text
    (tmp_path / "Python.h").touch()
    assert devices.uses_triton(torch.device("cuda"))


class CompileKernel(Callback):
    """Compiles a function of `module_name`, and records the progress line during compilation."""

    def __init__(self, module_name):
        self.module_name = module_name

    def on_train_batch_start(self, trainer, *_):
        def get_constant():
            self.progress_line = trainer.progress_bar_callback._format_line()
            return lambda: 0

        def kernel():
            return get_constant()

        numba.extending.overload(get_constant)(get_constant)
        kernel.__module__ = self.module_name
        numba.njit(kernel)()


@pytest.mark.parametrize(("module_name", "report_count"), [("lzapp.kernels", 1), ("simulator", 0)])
def test_only_compilation_of_kernels_is_reported(module_name, report_count, capsys):
    run_command(f"{FIT} --trainer.max_steps 2")
    capsys.readouterr()  # that run has filled the caches
    callback = CompileKernel(module_name)
    trainer = {"max_steps": 2, "callbacks": [callback]}
    run_tiny_fit(lzapp.fit, config="cartpole", trainer=trainer)
    assert capsys.readouterr().out.count("compiling    kernels") == report_count
    assert "compiling" in callback.progress_line
