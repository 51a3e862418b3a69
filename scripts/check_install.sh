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
    requirements+=(jax==0.10.0 jaxlib==0.10.0)  # the lower bound in pyproject.toml
fi
"$bin/pip" install -q "${requirements[@]}"

"$bin/python" - <<'PYTHON'
import pathlib, sys
import jax, mqjax

folder = pathlib.Path(mqjax.__file__).resolve().parent
assert folder.is_relative_to(pathlib.Path(sys.prefix).resolve()), f"mqjax came from {folder}"
assert (folder / "py.typed").is_file(), "py.typed was not installed"
print(f"Python {sys.version.split()[0]}, JAX {jax.__version__}")
PYTHON
"$bin/mqjax" reproduce cartpole star --out results "$@"
for figure in results/{cartpole,star}.png; do
    [[ -s $figure ]] || { echo "$figure was not written" >&2; exit 1; }
done
echo "The installation works."
