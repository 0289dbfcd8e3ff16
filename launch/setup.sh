#!/usr/bin/env bash
# Create or refresh .venv in the checkout. Does nothing when it is up to date.
#
#   launch/setup.sh [EXTRA]     EXTRA is one of pyproject.toml's extras, such as dev
#
# PYTHON names the interpreter to use (default: python3).
set -euo pipefail

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
extra=${1:-}
python=${PYTHON:-python3}
venv=$root/.venv
stamp=$venv/installed${extra:+-$extra}
unfinished=$venv/unfinished

mkdir -p "$venv"
exec 9<"$root/pyproject.toml"
flock 9 # two terminals must not install at once

# A virtual environment holds absolute paths, so a checkout that has moved needs a new one.
wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)
usable() {
  [[ ! -e $unfinished && $(cat "$venv/checkout" 2>/dev/null) == "$root" && -x $venv/bin/python ]]
}
if usable && [[ $(cat "$stamp" 2>/dev/null) == "$wanted" ]]; then
  exit 0
fi

if ! usable; then
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "Baton needs Python 3.11 or newer, and '$python' is not. Set PYTHON to one that is." >&2
    exit 1
  fi
  # pip cannot repair a package that it was stopped in the middle of, so start from nothing.
  "$python" -m venv --clear "$venv"
  echo "$root" >"$venv/checkout"
fi

echo "Installing Baton into $venv" >&2
touch "$unfinished"
status=0
(cd "$root" && "$venv/bin/python" -m pip install --constraint constraints.txt \
  --editable ".${extra:+[$extra]}" >&2) || status=$?
if ((status != 0)); then
  echo "The installation failed (see above). Run the same command to try again." >&2
  exit "$status"
fi
echo "$wanted" | tee "$venv/installed" >"$stamp"
rm "$unfinished"
