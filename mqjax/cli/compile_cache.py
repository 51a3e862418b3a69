"""Keep what a command compiles, so that the next one need not."""

import os
from contextlib import suppress

import jax
from platformdirs import user_cache_path

_MOST_BYTES = 2**30
_SHORTEST_SECONDS = 0.1


def keep_programs() -> None:
    """Unless JAX has been given a cache. Programs are code, so none goes in a results folder."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = user_cache_path("mqjax") / "programs"
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _SHORTEST_SECONDS)
