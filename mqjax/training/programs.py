"""The compiled training loop: a program for each shape of chunk, of which a few are kept."""

import threading
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from mqjax._xla import workers
from mqjax._xla.compiled import Compiled
from mqjax._xla.packed import Packed
from mqjax.training import loop
from mqjax.training.groups import Chunk

KEPT = 16  # programs that outlive their chunks, so that training again compiles nothing
BYTES = 24 * 2**20  # of one, roughly: its machine code, and what JAX traced on the way

_choosing = threading.Lock()  # `lru_cache` would give two threads that miss at once one each


class CompiledLoop:
    """JAX holds what it compiles for as long as the function lives, so each has its own."""

    def __init__(self) -> None:
        self.init = Compiled(_init)
        self.advance = Compiled(_advance, donate_first=True, whole=False)
        self.devices: set[Any] = set()  # those for which it has been compiled


def loop_for(shared: Packed, chunk: Chunk) -> CompiledLoop:
    arrays, structure = jax.tree.flatten(Packed.of((shared, chunk)))
    with _choosing:
        return kept(structure, *map(jax.typeof, arrays))


@lru_cache(KEPT)
def kept(structure: Any, *arrays: Any) -> CompiledLoop:
    return CompiledLoop()


def compile_side_by_side(program: CompiledLoop, shared: Packed, chunk: Chunk) -> None:
    """Compile `init` for the default device while `advance` is being traced."""
    packed = jax.tree.map(_shape, Packed.of((shared, chunk)))
    init = program.init.lowered(*packed.unpacked())
    advance = partial(program.advance.lowered, init.out_info, *packed.unpacked(), np.int32(0))
    workers.run_short([lambda: advance().compile(), init.compile])


def _shape(array: Any) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(array)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


def _init(shared: Packed, chunk: Chunk) -> loop.Progress:
    return loop.init(chunk.of(shared.unpacked()))


def _advance(progress: loop.Progress, shared: Packed, chunk: Chunk, until: Array) -> loop.Progress:
    return loop.advance(progress, chunk.of(shared.unpacked()), until)
