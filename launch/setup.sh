#!/usr/bin/env bash
# Create or refresh .venv in the checkout. Does nothing when it is up to date.
#
#   launch/setup.sh [EXTRA]     EXTRA is one of pyproject.toml's extras, such as dev or trtllm
#
# PYTHON names the interpreter to use (default: python3).
set -euo pipefail

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
extra=${1:-}
python=${PYTHON:-python3}
venv=$root/.venv
stamp=$venv/installed${extra:+-$extra}
made_for=$venv/checkout
unfinished=$venv/unfinished

exec 9<"$root/pyproject.toml"
flock 9 # two terminals must not install at once

needs_new_venv() {
  [[ -x $venv/bin/python && -e $venv/bin/pip ]] || return 0
  [[ -e $made_for ]] || return 1 # one that the user made is never thrown away
  # pip cannot repair a half-written package, and an environment holds absolute paths.
  [[ -e $unfinished || $(<"$made_for") != "$root" ]]
}

if needs_new_venv; then
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "Baton needs Python 3.11 or newer, and '$python' is not. Set PYTHON to one that is." >&2
    exit 1
  fi
  "$python" -m venv --clear "$venv"
  echo "$root" >"$made_for"
fi

wanted=$(cat "$root/pyproject.toml" "$root"/constraints*.txt | cksum)
if [[ -e $stamp && $(<"$stamp") == "$wanted" ]]; then
  exit 0
fi

# TensorRT-LLM pins another PyTorch than constraints.txt does, and must keep it.
constraints=(--constraint constraints.txt)
if [[ $extra == trtllm ]]; then
  constraints=(--constraint constraints-trtllm.txt)
elif packages=("$venv"/lib/python*/site-packages/tensorrt_llm) && [[ -d ${packages[0]} ]]; then
  constraints=()
fi

echo "Installing Baton into $venv" >&2
touch "$unfinished"
status=0
(cd "$root" && "$venv/bin/python" -m pip install "${constraints[@]}" \
  --editable ".${extra:+[$extra]}" >&2) || status=$?
if [[ $extra == dev ]] && ((status == 0)); then
  # A test runs Dynamo's stock frontend, which needs none of that package's other dependencies.
  "$venv/bin/python" -m pip install --no-deps ai-dynamo==1.6.1 >&2 || status=$?
fi
if [[ $extra == trtllm ]] && ((status == 0)); then
  # A newer transformers leaves this behind, and the pinned one fails to load models beside it.
  "$venv/bin/python" -m pip uninstall --yes kernels >&2 || status=$?
fi
if ((status != 0)); then
  echo "The installation failed (see above). Run the same command to try again." >&2
  exit "$status"
fi
echo "$wanted" | tee "$venv/installed" >"$stamp"
rm "$unfinished"
