"""Traced programs against PyTorch, on values other than those of the trace."""

import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from lzapp.kernels.compiler import codegen, linker
from lzapp.kernels.compiler.buffers import list_tensors
from lzapp.kernels.compiler.errors import UnsupportedError
from lzapp.kernels.compiler.ir import TorchCall
from lzapp.kernels.compiler.program import BatchedProgram, Program
from lzapp.kernels.compiler.tracer import Tracer


def compile_program(function, *inputs):
    with Tracer() as tracer:
        results = list_tensors(function(*inputs))
    tracer.restore_state()
    return Program.from_trace(tracer, results), results


def verify_program(function, *shapes, **tolerance):
    """Compare the program with `function`, and return the operators that PyTorch still runs."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in shapes]
    program, results = compile_program(function, *inputs)
    for _ in range(2):
        input_copies = [x.normal_().clone() for x in inputs]
        with torch.random.fork_rng():
            program.run()
        assert_close(
            [results, inputs], [list_tensors(function(*input_copies)), input_copies], **tolerance
        )
    return [
        statement.function.__name__
        for statement in program.statements
        if isinstance(statement, TorchCall)
    ]


def add_gradients(function):
    def run_with_gradients(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        outputs = list_tensors(function(*leaves))
        return outputs, torch.autograd.grad(sum((x * x).sum() for x in outputs), leaves)

    return run_with_gradients


@pytest.mark.parametrize("vector_count", [1, 4])  # with AVX-512 and without
@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 3, 2), (13, 7, 41), (6, 33, 64), (19, 1, 147)])
def test_linear_and_layer_norm_match_at_any_size(sizes, vector_count, monkeypatch):
    def run_layers(x, weight, bias, gain):
        hidden = functional.linear(x, weight, bias).relu()
        return hidden, functional.layer_norm(hidden + gain, [outputs], gain, bias, eps=0.1)

    monkeypatch.setattr(codegen, "TILE_VECTORS", vector_count)
    rows, inputs, outputs = sizes
    shapes = (rows, inputs), (outputs, inputs), (outputs,), (outputs,)
    assert not verify_program(add_gradients(run_layers), *shapes, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 35, 2), (17, 4, 41)])
def test_reductions_over_every_axis(shape):
    def run_reductions(x):
        transposed = x.transpose(0, 2)
        softmaxes = [[x.softmax(axis), transposed.log_softmax(axis)] for axis in range(3)]
        return softmaxes, x.sum((0, 2)), transposed.mean(1), x.norm(dim=0), x[:, -1].sum()

    assert not verify_program(add_gradients(run_reductions), shape, atol=1e-3, rtol=1e-4)
    assert not verify_program(lambda x: [x.amax(1), x.amax(), x.cumsum(1), x.cumprod(0)], shape)


def test_elementary_functions_are_accurate_over_the_float_range():
    def run_functions(x):
        names = ("exp", "log", "log1p", "tanh", "sigmoid", "atanh", "sqrt", "relu", "abs", "sgn")
        return [getattr(x, name)() for name in names], functional.softplus(x), x.clamp(-1, 2)

    sizes = torch.cat([torch.logspace(-30, 30, 121), torch.linspace(0, 80, 997)])
    x = torch.cat([sizes, -sizes, torch.tensor([1, -1, math.inf, -math.inf, math.nan])])
    input_buffer = torch.zeros_like(x)
    program, results = compile_program(run_functions, input_buffer)
    input_buffer.copy_(x)
    program.run()
    assert_close(results, list_tensors(run_functions(x)), rtol=3e-6, atol=1e-37, equal_nan=True)


def test_masks_integers_and_lookups():
    def run_mixed_dtypes(x, table):
        counts, mask = (x.abs() * 2).long().clamp(max=4), x > 0
        embeddings = add_gradients(lambda weight: functional.embedding(counts, weight))(table)
        columns = counts.index_select(1, torch.tensor([2, 0, 2]))
        masks = ~mask | (counts == 1), mask + mask, mask * (counts >= 1.5), mask.sum(0)
        return embeddings, columns, masks, x.masked_fill(mask, -1e9), x.double().square().mean(0)

    assert not verify_program(run_mixed_dtypes, (19, 3), (5, 20), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("invalid_index", [-1, 5])
@pytest.mark.parametrize(
    "lookup",
    [
        lambda index, table: functional.embedding(index, table),
        lambda index, table: table.long().index_select(1, index),
        lambda index, table: table.index_select(0, index),
        lambda index, table: table.gather(0, index[:, None]),
        lambda index, table: table.scatter(0, index[:, None], 1.0),
    ],
    ids=["embedding", "select columns", "select rows", "gather", "scatter"],
)
def test_index_out_of_range_raises_pytorchs_error(lookup, invalid_index):
    index, table = torch.tensor([0, 4]), torch.randn(5, 5)
    program, _ = compile_program(lookup, index, table)
    program.run()
    index[0] = invalid_index
    with pytest.raises((IndexError, RuntimeError)) as expected:
        lookup(index, table)
    with pytest.raises(expected.type) as actual:
        program.run()
    assert str(actual.value) == str(expected.value)


def test_uint8_is_unsigned_and_wraps():
    def run_byte_operators(x):
        frames = (x * 100).long().byte()
        before, after = frames[:, :-1], frames[:, 1:]
        change, planes = before.maximum(after) - before.minimum(after), frames.unbind(1)
        wrapped = before - after, -frames, frames.abs(), frames + 200, (x.abs() * 20).byte()
        return change.amax(2) / 255, change.amax(3), torch.stack(planes, 3), wrapped, frames > 130

    assert not verify_program(run_byte_operators, (2, 3, 19, 37))


def test_mutating_operators_keep_their_order():
    def run_mutations(x, matrix):
        before, product, counter = x * 2, x @ matrix, torch.zeros(7, 7)
        early = counter + x
        x += 1
        counter[2:4] += x[:2]
        matrix.T[0].mul_(3)
        second_product = x @ matrix.T
        matrix.add_(x @ x)
        return before + x, product - x, early, counter, second_product, x @ matrix.T

    assert not verify_program(run_mutations, (7, 7), (7, 7), atol=1e-4, rtol=1e-4)


def test_unsupported_operators_run_in_pytorch_in_order():
    def run_unsupported(x, mean):
        normal = functional.batch_norm(x.sin() * 2, mean, torch.ones(3), training=True)
        return functional.dropout(normal, 0.5) + torch.randn(3), mean * 2

    torch_calls = verify_program(run_unsupported, (9, 3), (3,))
    assert {"sin.default", "native_batch_norm.default", "randn.default"} < set(torch_calls)


@pytest.mark.parametrize("function", [lambda x: x * x.sum().item(), lambda x: x[x > 0]])
def test_value_dependent_function_is_unsupported(function):
    with pytest.raises(UnsupportedError):
        compile_program(function, torch.ones(3))


def test_signed_integers_follow_pytorchs_rounding_and_casts():
    def run_integer_operators(x, y):
        numerator, divisor = (x * 50).long(), (y * 3).long() * 2 + 1
        quotients = numerator // divisor, numerator.div(divisor, rounding_mode="trunc")
        small = numerator.to(torch.int8)
        casts = small.byte(), small.float(), small.byte().to(torch.int8), small < -3, ~small
        extrema = small.max(1), numerator.min(0), x.argmax(1), (x > 2).any(1), (x > -2).all(0)
        return quotients, numerator % divisor, casts, extrema, x % 0.7, x // -0.3

    assert not verify_program(run_integer_operators, (5, 19), (5, 19))


def test_integer_division_by_zero_raises_pytorchs_error():
    numerator, divisor = torch.tensor([7, -(2**63)]), torch.tensor([2, 1])
    program, (quotient,) = compile_program(torch.floor_divide, numerator, divisor)
    divisor.fill_(-1)
    program.run()
    assert quotient[0] == -7
    divisor[0] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        program.run()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x[:1],
        lambda x: x + (x > 40).any(),
        lambda x: x.softmax(0),
        lambda x: x.flip(0),
        lambda x: x @ x.T,
        lambda x: x + torch.arange(len(x))[:, None],
        lambda x: x.flatten().roll(1, 0).view_as(x),
    ],
)
def test_batched_program_rejects_dependence_between_rows(function):
    with pytest.raises(UnsupportedError, match="mixes the rows"):
        BatchedProgram(lambda x: (function(x),), [torch.randn(3, 4)])


def test_object_cache_is_reused_repaired_and_bounded(monkeypatch, tmp_path):
    def compile_without_memory_cache(factor):
        monkeypatch.setattr(linker, "_addresses", {})
        assert not verify_program(lambda x: x * factor, (3,))
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.o")}

    monkeypatch.setattr(linker, "get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(linker, "MAX_CACHED_FILES", 2)
    (path,) = modification_times = compile_without_memory_cache(2)
    assert compile_without_memory_cache(2) == modification_times
    content = path.read_bytes()
    path.write_bytes(content[:100])
    compile_without_memory_cache(2)
    assert path.read_bytes() == content
    compile_without_memory_cache(3)
    assert len(compile_without_memory_cache(4)) == 2


def test_cached_program_is_loaded_without_generating_code(monkeypatch, tmp_path):
    monkeypatch.setattr(linker, "get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr(linker, "_addresses", {})
    assert not verify_program(lambda x, y: (x @ y).relu(), (3, 5), (5, 7))
    monkeypatch.setattr(linker, "_addresses", {})
    monkeypatch.setattr(codegen, "generate_function", None)
    assert not verify_program(lambda x, y: (x @ y).relu(), (3, 5), (5, 7))
    with pytest.raises(TypeError):  # other shapes need other code
        verify_program(lambda x, y: (x @ y).relu(), (3, 6), (6, 7))
