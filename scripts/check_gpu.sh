#!/usr/bin/env bash
# Run the tests and the benchmarks on a GPU, and keep their output in DIR (results/gpu by default).
# The active environment needs JAX's CUDA build and `pip install -e '.[dev,benchmarks]'`.
#
#   scripts/check_gpu.sh [DIR]
set -euo pipefail
out=$(realpath -m "${1:-results/gpu}")
cd "$(dirname "$0")/.."

device=$(python - <<'PYTHON'
import sys
import jax

if jax.default_backend() != "gpu":
    sys.exit(
        f"JAX sees no GPU, only {jax.devices()}. Install JAX's CUDA build, "
        "and check nvidia-smi, JAX_PLATFORMS and CUDA_VISIBLE_DEVICES."
    )
print("Python", sys.version.split()[0], "on", ", ".join(d.device_kind for d in jax.devices()))
jax.print_environment_info()
PYTHON
)
mkdir -p "$out"
echo "$device" | tee "$out/device.txt"

failed=""
step() {
    local name=$1
    shift
    echo "== $*"
    "$@" 2>&1 | tee "$out/$name.txt" || failed+=" $name"
}
step versions python -m pip list
# Tests start child processes, which need some of the GPU's memory too.
tests=(env XLA_PYTHON_CLIENT_PREALLOCATE=false python -m pytest -q)
step tests "${tests[@]}"
# By default their small runs stay on the CPU.
step tests_on_gpu env JAX_DEFAULT_DEVICE=gpu "${tests[@]}"
step compare_large python benchmarks/compare.py G1 G2 G3 G4 G5 --peers plain
step compare python benchmarks/compare.py --peers plain
step wide python benchmarks/wide.py
if [[ $failed ]]; then
    echo "Failed:$failed. The output is in $out." >&2
    exit 1
fi
