"""How much work goes side by side, by backend. These sizes set speed and memory, never a draw."""

import math

from mqjax import backend

_VECTOR = 16  # float32 lanes in the widest CPU registers
_CPU_LANES = 64  # runs in one call; more spill out of the cache
_CPU_LEAVES = 8192  # leaves in flight that the second cache holds
_CPU_CHUNK_LEAVES = 1024  # and the first
_CPU_REPLAY_BYTES = 2**30
_WORTH_A_THREAD = 2**15  # leaves whose targets take longer than waking another core

# On an accelerator, as much as fits.
_DEVICE_LEAVES = 2**21
_DEVICE_BYTES = 2**32


def lanes_for_runs(runs: int, leaves: int, wide: bool, bytes_per_run: int) -> int:
    """Runs per compiled call, where each has `leaves` leaves in one step's trees."""
    if not backend.on_cpu():
        return _even(runs, min(_DEVICE_LEAVES // leaves, _DEVICE_BYTES // bytes_per_run))
    most = min(_CPU_LANES, _CPU_LEAVES // leaves, _CPU_REPLAY_BYTES // bytes_per_run)
    return 1 if wide else _vectorised(_even(math.ceil(runs / backend.workers()), most), leaves)


def grows_ahead(lanes: int, leaves: int, block: int) -> bool:
    """Whether a block's trees grow at once. That pays where one step's are too few to vectorise."""
    if not backend.on_cpu():
        return lanes * leaves * block <= _DEVICE_LEAVES
    return lanes < _VECTOR and lanes * leaves * block <= _CPU_LEAVES


def split_roots(roots: int, leaves: int, wide: bool) -> tuple[int, int, int]:
    """Cut a batch of trees into shares (one per core), chunks per share, and roots per chunk."""
    if not backend.on_cpu():
        shares, lanes = 1, _even(roots, _DEVICE_LEAVES // leaves)
    else:
        work = roots * leaves * (_VECTOR if wide else 1)
        shares = max(1, min(backend.workers(), roots, work // _WORTH_A_THREAD))
        # Small trees fill the first cache; deep ones still want a few vectors of roots.
        most = max(_CPU_CHUNK_LEAVES // leaves, min(_CPU_LANES, _CPU_LEAVES // leaves))
        lanes = _vectorised(_even(math.ceil(roots / shares), _VECTOR if wide else most), leaves)
        lanes = 1 if wide and lanes * leaves > _CPU_CHUNK_LEAVES else lanes
    return shares, math.ceil(roots / (shares * lanes)), lanes


def _even(items: int, most: int) -> int:
    """The size of the fewest equal groups of at most `most` items, and at least 1."""
    groups = math.ceil(items / max(most, 1))
    return math.ceil(items / groups) if groups else 1


def _vectorised(lanes: int, leaves: int) -> int:
    """Pad lanes to whole vectors; or, if they are few, let one tree vectorise over its leaves."""
    if lanes >= _VECTOR:
        return _VECTOR * math.ceil(lanes / _VECTOR)
    return 1 if leaves >= 2 * _VECTOR else 1 << (lanes - 1).bit_length()
