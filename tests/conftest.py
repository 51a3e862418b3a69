import gc
import os
from collections import Counter

import jax
import matplotlib
import pytest

matplotlib.use("agg")
gc.set_threshold(20_000)  # tracing makes objects by the million, and frees few


def pytest_collection_modifyitems(items):
    """Of a test that is marked `slow_after(n)`, only the first n cases are left in `make test`."""
    seen = Counter()
    for item in items:
        if mark := item.get_closest_marker("slow_after"):
            seen[item.path, item.originalname] += 1
            if seen[item.path, item.originalname] > mark.args[0]:
                item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory):
    """Workers and their child processes compile each program once between them."""
    folder = tmp_path_factory.getbasetemp()
    cache = str((folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "compiled")
    for name, value in {
        "jax_compilation_cache_dir": cache,
        "jax_persistent_cache_min_compile_time_secs": 0.3,
    }.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Most tests compile much and compute little, so LLVM's optimiser is left out of them."""
    marks = {mark.name for mark in request.node.iter_markers()}
    is_quick = "optimised" not in marks and ("slow" not in marks or "slow_after" in marks)
    jax.config.update("jax_disable_most_optimizations", is_quick)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def cluster_environment(monkeypatch):
    """These tasks ask for no GPU, and submitting adds to the path."""
    monkeypatch.delenv("JAX_DEFAULT_DEVICE", raising=False)
    monkeypatch.setenv("PYTHONPATH", os.getenv("PYTHONPATH", ""))


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
