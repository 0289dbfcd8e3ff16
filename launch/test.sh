#!/usr/bin/env bash
# Install Baton if needed and run its tests.
#
#   launch/test.sh [--all] [PYTEST_ARGS]
#
# The slow tests are left out, unless `--all` is given. A path, `-k` or `-m` runs what it names,
# slow or not. Paths start from the checkout's root.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
launch/setup.sh dev
unset PYTHONDONTWRITEBYTECODE # tests start many processes, and each would compile Baton again
exec .venv/bin/python -m pytest --numprocesses=auto "$@"
