"""Compiles PyTorch functions to machine code, with the LLVM that Numba ships.

The stages are `tracer` and `lowering` (ATen operators to the loops of `ir`), `batching` (inference
only), `passes`, `codegen` and `program`, whose instruction table `runtime` executes.
"""
