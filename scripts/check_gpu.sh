#!/usr/bin/env bash
# Run the tests and the benchmarks on a GPU, and keep their output in DIR (results/gpu by default).
# The active environment needs JAX's CUDA build and `pip install -e '.[dev,benchmarks]'`.
#
#   scripts/check_gpu.sh [--quick] [DIR]
#
# --quick ends within ten minutes. It runs a few tests of learning, of resuming after a kill and of
# rollouts side by side, and then the G rows and the crossover. A step that runs out of time fails.
set -euo pipefail
quick=false
if [[ ${1:-} == --quick ]]; then
    quick=true
    shift
fi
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
# Tests and peers start child processes, which need some of the GPU's memory too.
export XLA_PYTHON_CLIENT_PREALLOCATE=false
# By default the tests' small runs stay on the CPU.
on_gpu=(env JAX_DEFAULT_DEVICE=gpu python -m pytest -q)
compare=(python benchmarks/compare.py --peers plain --rounds 3)
if $quick; then
    step tests_on_gpu timeout -k 5 170 "${on_gpu[@]}" -n 8 \
        tests/test_accelerators.py::test_training_agrees \
        tests/test_papers.py::test_depth_one_diverges_and_depths_two_and_four_converge \
        tests/test_resume.py::test_a_killed_sweep_resumes_from_its_checkpoint_to_the_same_bits \
        tests/test_rollouts.py::test_updates_are_those_of_a_loop_in_numpy \
        tests/test_rollouts.py::test_an_update_of_the_preset_is_pqns
    step compare_large timeout -k 5 140 "${compare[@]}" G1 G2 G3 G4 G5
    step compare_pqn timeout -k 5 160 "${compare[@]}" G6-1 G6-16
    step crossover timeout -k 5 80 python benchmarks/crossover.py cartpole
else
    step tests python -m pytest -q
    step tests_on_gpu "${on_gpu[@]}"
    step compare_large "${compare[@]}" G1 G2 G3 G4 G5 G6-1 G6-16
    step compare "${compare[@]}" T1 T2 T3 T4 L1 L2 L3 L4 L5 J1 J2 J3 J4 J5
    step crossover python benchmarks/crossover.py
    step wide python benchmarks/wide.py
fi
if [[ $failed ]]; then
    echo "Failed:$failed. The output is in $out." >&2
    exit 1
fi
