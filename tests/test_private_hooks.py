"""The private APIs of other libraries that lzapp uses. A failure identifies the changed one."""

import ast
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.strategies import DDPStrategy
from run_helpers import SHORT_RUN_SETTINGS, create_trainer, train_module

import lzapp
from lzapp.kernels.jit import as_array, jit_helper, jit_kernel

CHECKOUT = Path(__file__).parents[1]
SOURCE_DIRECTORIES = ("lzapp", "lightning_modules", "datamodules", "kernels", "configs")
PYTHON_DOCUMENTED_NAMES = {
    "_replace",
    "_make",
    "_fields",
    "_asdict",
    "_exit",
    "_current_frames",
}  # by Python


def test_every_private_name_in_use_is_tested_here():
    used = set()
    defined = set()
    for path in (path for name in SOURCE_DIRECTORIES for path in (CHECKOUT / name).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute):
                on_self = isinstance(node.value, ast.Name) and node.value.id == "self"
                (defined if on_self and isinstance(node.ctx, ast.Store) else used).add(node.attr)
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined.add(node.id)
            elif isinstance(node, ast.ImportFrom):
                used.update(node.module.split("."), (alias.name for alias in node.names))
    private = {
        name for name in used - defined - PYTHON_DOCUMENTED_NAMES if name[0] == "_" != name[1]
    }
    tested = Path(__file__).read_text(encoding="utf-8")
    assert "_standard_gamma" in private and not {name for name in private if name not in tested}


def test_lightning_connectors_handle_signals_and_select_the_checkpoint():
    """SignalHandler and Run replace these two methods. Each hook sets `_current_fx_name`."""

    class RecordingModule(lzapp.EfficientZero):
        def on_train_start(self):
            super().on_train_start()
            observed.extend([signal.getsignal(signal.SIGTERM), vars(self)["_current_fx_name"]])

    observed = []
    original_handler = signal.getsignal(signal.SIGTERM)
    trainer = create_trainer(max_steps=1)
    assert trainer._signal_connector.register_signal_handlers
    trainer._signal_connector.register_signal_handlers = lambda: None
    trainer._checkpoint_connector._select_ckpt_path = lambda _, path, **__: observed.append(path)
    train_module("CartPole-v1", RecordingModule(), trainer=trainer, **SHORT_RUN_SETTINGS)
    assert observed == [None, original_handler, "on_train_start"]


def test_fit_loop_counts_fetched_and_stepped_batches():
    """`extend_step` advances both."""
    counts = []

    def record_counts(trainer, *_):
        loop = trainer.fit_loop
        counts.append((loop._data_fetcher.fetched, loop.epoch_loop._batches_that_stepped))

    trainer = create_trainer(
        max_steps=2, callbacks=[LambdaCallback(on_train_batch_end=record_counts)]
    )
    train_module("CartPole-v1", trainer=trainer, **SHORT_RUN_SETTINGS)
    assert counts == [(1, 0), (2, 1)]


def test_single_device_trainer_exposes_its_cluster_environment():
    cluster = SLURMEnvironment()
    assert create_trainer(plugins=[cluster])._accelerator_connector.cluster_environment is cluster


def test_strategy_exposes_start_method_and_layer_sync():
    assert DDPStrategy()._start_method == "popen"
    assert DDPStrategy(start_method="spawn")._start_method == "spawn"
    for sync_batchnorm in (True, False):
        trainer = create_trainer(strategy="ddp", devices=2, sync_batchnorm=sync_batchnorm)
        assert bool(trainer.strategy._layer_sync) == sync_batchnorm


def test_strategy_exposes_ddp_kwargs():
    assert DDPStrategy(find_unused_parameters=True)._ddp_kwargs == {"find_unused_parameters": True}


def test_a_trainer_has_a_val_check_interval_only_if_it_is_a_count():
    assert create_trainer(val_check_interval=3).val_check_interval == 3
    assert not hasattr(create_trainer(val_check_interval="00:00:00:05"), "val_check_interval")


def test_standard_gamma_accepts_a_generator():
    first, second = (
        torch._standard_gamma(torch.full([4000], 0.3), torch.Generator().manual_seed(0))
        for _ in range(2)
    )
    assert torch.equal(first, second) and first.mean() == pytest.approx(0.3, abs=0.05)


def test_a_module_lists_its_non_persistent_buffers():
    module = torch.nn.Module()
    module.register_buffer("cache", torch.zeros(1), persistent=False)
    assert module._non_persistent_buffers_set == {"cache"}


def test_torch_private_functions_exist():
    from torch.utils._pytree import tree_leaves

    assert tree_leaves((1, [2, (3,)])) == [1, 2, 3]
    assert torch._foreach_mul([torch.ones(1)], torch.tensor(2.0))[0] == 2
    assert isinstance(torch.cpu._is_avx512_bf16_supported(), bool)
    stubs = Path(torch.__file__).with_name("_C") / "__init__.pyi"  # a CPU build has only these
    assert "def _cuda_clearCublasWorkspaces()" in stubs.read_text(encoding="utf-8")
    assert "def _cuda_endAllocateToPool(device: _int, " in stubs.read_text(encoding="utf-8")
    assert not torch.cuda.is_available() or torch._C._cuda_clearCublasWorkspaces


def test_dispatch_mode_exposes_mutated_arguments():
    from torch.utils._python_dispatch import TorchDispatchMode

    class WriteRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            writes.append(function._schema.arguments[0].alias_info.is_write)
            return function(*args, **kwargs or {})

    writes = []
    destination = [torch.zeros(1)]
    source = [torch.ones(1)]
    with WriteRecorder():
        torch._foreach_copy_(destination, source)
    assert writes == [True] and destination[0] == 1


def test_composite_operator_runs_under_an_explicit_dispatch_key():
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    linear = torch.ops.aten.linear.default
    assert torch._C._dispatch_has_kernel_for_dispatch_key(linear.name(), key)
    assert linear._op_dk(key, torch.ones(1, 2), torch.ones(1, 2)) == 2


def test_torch_stores_hooks_and_members_in_private_dicts():
    from torch.optim.optimizer import (
        _global_optimizer_post_hooks,
        _global_optimizer_pre_hooks,
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )

    modules = torch.nn.modules.module
    layer = torch.nn.BatchNorm1d(1)
    weight = layer.weight
    optimizer = torch.optim.SGD(layer.parameters())
    assert (len(layer._parameters), len(layer._buffers), layer._modules) == (2, 3, {})
    tables = {
        layer.register_forward_hook: lambda: layer._forward_hooks,
        layer.register_forward_pre_hook: lambda: layer._forward_pre_hooks,
        layer.register_full_backward_hook: lambda: layer._backward_hooks,
        layer.register_full_backward_pre_hook: lambda: layer._backward_pre_hooks,
        weight.register_hook: lambda: weight._backward_hooks,
        weight.register_post_accumulate_grad_hook: lambda: weight._post_accumulate_grad_hooks,
        optimizer.register_step_pre_hook: lambda: optimizer._optimizer_step_pre_hooks,
        optimizer.register_step_post_hook: lambda: optimizer._optimizer_step_post_hooks,
        register_optimizer_step_pre_hook: lambda: _global_optimizer_pre_hooks,
        register_optimizer_step_post_hook: lambda: _global_optimizer_post_hooks,
        modules.register_module_forward_hook: modules._has_any_global_hook,
    }
    for register, table in tables.items():
        with register(lambda *_: None):
            assert table()
        assert not table()


def test_time_limit_exposes_its_limit_and_step_count():
    env = gym.wrappers.TimeLimit(gym.make("CartPole-v1"), 7)
    env.reset(seed=0)
    env.step(0)
    assert (env._max_episode_steps, env._elapsed_steps) == (7, 1)


def test_function_mode_records_calls_unless_disabled():
    """test_compiled_step.py covers `_python_dispatch` and `_jit_set_onnx_log_enabled`."""
    tensor = torch.ones(2)
    observed = []

    class FunctionRecorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            observed.append(function)

    with FunctionRecorder():
        torch._assert_async(tensor)
        with torch._C.DisableTorchFunction():
            view = tensor[:1].zero_()
    assert not torch._C._dynamo.eval_frame.get_eval_frame_callback()
    assert observed == [torch._assert_async] and view._base is tensor and tensor._version == 1


def test_numba_helper_gets_no_separate_machine_code():
    """`jit_helper` replaces `_optimize_final_module`, sets `_finalized`, and calls
    `_get_module_for_linking` before it edits `_final_module`. `as_array` calls `_getvalue`.
    """
    matrix = torch.arange(6).view(2, 3)
    read = jit_helper(lambda address: as_array(address, (2, 3), np.int64)[1, 1])
    assert jit_kernel(lambda address: read(address) + 1, cache=False)(matrix.data_ptr()) == 5
    (result,) = read.overloads.values()
    assert "define available_externally" in result.library.get_llvm_str()
