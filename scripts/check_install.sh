#!/usr/bin/env bash
# Install the committed HEAD into a clean environment, and run the main job away from the checkout:
#
#   scripts/check_install.sh PYTHON wheel|git oldest|newest [ARGUMENTS OF mqjax reproduce ...]
set -euo pipefail
if [[ ! "${2-} ${3-}" =~ ^(wheel|git)\ (oldest|newest)$ ]]; then
    echo "usage: $0 PYTHON wheel|git oldest|newest [ARGUMENT ...]" >&2
    exit 2
fi
python=$1 source=$2 age=$3
shift 3
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
"$python" -m venv "$scratch/venv"
cd "$scratch"
bin=$scratch/venv/bin

package=git+$("$bin/python" -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' \
    "$checkout")
if [[ $source == wheel ]]; then
    # Without git there is no HEAD to read, so the files are taken as they are.
    git -C "$checkout" rev-parse HEAD &> /dev/null || package=$checkout
    "$bin/pip" wheel -q --no-deps --wheel-dir dist "$package"
    package=$(echo dist/*.whl)
fi
requirements=("$package")
if [[ $age == oldest ]]; then
    "$bin/python" - "$checkout/pyproject.toml" > oldest.txt <<'PYTHON'
import pathlib, re, sys, tomllib

project = tomllib.loads(pathlib.Path(sys.argv[1]).read_text("utf-8"))["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["slurm"]:
    bound = re.match(r"([\w.-]+)>=([\d.]+)", requirement)
    assert bound, f"{requirement} has no lower bound in pyproject.toml. Write NAME>=VERSION."
    print("==".join(bound.groups()))
PYTHON
    requirements+=(--requirement oldest.txt)
fi
"$bin/pip" install -q "${requirements[@]}"

"$bin/python" -W error - <<'PYTHON'
import importlib, pathlib, pkgutil, sys
import gymnasium, gymnax, jax, mqjax, optax

for module in pkgutil.walk_packages(mqjax.__path__, "mqjax."):
    if module.name != "mqjax.__main__":
        importlib.import_module(module.name)

folder = pathlib.Path(mqjax.__file__).resolve().parent
assert folder.is_relative_to(pathlib.Path(sys.prefix).resolve()), f"mqjax came from {folder}"
assert (folder / "py.typed").is_file(), "py.typed was not installed"
print(f"Python {sys.version.split()[0]}, JAX {jax.__version__}")
PYTHON
export PYTHONWARNINGS=error::UserWarning,error::FutureWarning
"$bin/mqjax" reproduce cartpole star --out results "$@"

# What that leaves out: gymnax, toy-text, optax, a network, a report and the exact analysis.
cat > rest.toml <<'TOML'
steps = 200
seeds = 2
optimizer = "adam"
variants = [
    { problem = "MountainCar-v0", features = "network", hidden_units = 8, eval_episodes = 1 },
    { problem = "FrozenLake-v1", learning_rate = [0.01, 0.1] },
]
TOML
"$bin/mqjax" sweep rest.toml --out rest --csv rest.csv
"$bin/mqjax" analyze three-cycle --depth 1,2 --breadth 2
if [[ $age == oldest ]]; then
    "$bin/mqjax" sweep --problem bias --steps 200 --seeds 1 --out array \
        --slurm --slurm-option cluster=local
fi
for figure in results/{cartpole,star}.png rest/figures/FrozenLake-v1-curves.png; do
    [[ -s $figure ]] || { echo "$figure was not written" >&2; exit 1; }
done
echo "The installation works."
