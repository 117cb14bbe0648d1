"""The Triton kernels compile for real GPUs. It runs in a subprocess, without the interpreter."""

import os
import subprocess
import sys

import pytest


def compile_kernels(capability):
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    import lzapp
    from lzapp.kernels.search import tree, triton_backend, triton_states

    # Over the two capabilities, each case is compiled with and without chance nodes.
    chance_action_counts = (18, 7) if capability == 80 else (1, 362)
    target = GPUTarget("cuda", capability, 32)
    for rule, action_count in [
        (lzapp.Puct(simulations=50), 1),
        (lzapp.Gumbel(simulations=16, parallel_leaves=8), 18),
        (lzapp.Puct(simulations=600, proven_win=1, parallel_leaves=3), 7),
        (lzapp.Gumbel(simulations=32, proven_win=1), 362),
    ]:
        backend = triton_backend.TritonBackend(
            tree.allocate_tree(4, action_count, rule, torch.device("cpu")), rule, ()
        )
        row = torch.zeros(4)
        legal = torch.ones(4, action_count).bool() if action_count % 2 else None
        for call in (0, 1, backend.tree.call_schedule.shape[1] - 1):
            chance = row.bool() if call and action_count in chance_action_counts else None
            edge = row if call else None
            backend.bind_outputs((row, row, edge, edge, legal, chance), ())
            arguments, constants = backend.get_launch_arguments(call)
            types = dict(
                zip(
                    triton_backend.advance_trees.arg_names,
                    map(mangle_type, arguments),
                    strict=False,
                )
            )
            source = ASTSource(
                triton_backend.advance_trees,
                types | dict.fromkeys(constants, "constexpr"),
                constants,
            )
            print(len(triton.compile(source, target, backend.launch_options).asm["cubin"]))

    parts = [torch.zeros(4), torch.zeros(4, 2304), torch.zeros(4, 9, dtype=torch.bool)]
    mover = triton_states.StateMover(backend.tree, [(x, x) for x in parts])
    types = [
        tuple(map(mangle_type, x)) if isinstance(x, tuple) else mangle_type(x)
        for x in mover.get_launch_arguments(parts)
    ]
    types = dict(zip(triton_states.move_states.arg_names, [*types, "constexpr"], strict=True))
    source = ASTSource(
        triton_states.move_states, types, {"BLOCK_SIZE": triton_states.STATE_BLOCK_SIZE}
    )
    print(len(triton.compile(source, target).asm["cubin"]))


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile(capability):
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, __file__, str(capability)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert [int(size) > 1000 for size in result.stdout.split()] == [True] * 13


if __name__ == "__main__":
    compile_kernels(int(sys.argv[1]))
