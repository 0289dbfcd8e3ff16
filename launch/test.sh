#!/usr/bin/env bash
# Install Baton if needed and run its tests.
#
#   launch/test.sh [--all] [PYTEST_ARGS]
#
# Without PYTEST_ARGS the whole suite runs, in two processes. With them pytest runs in one, from
# the checkout's root, unless they include `-n 2`. `--all` changes nothing, as no test is left out.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
launch/setup.sh dev
[[ ${1:-} != --all ]] || shift
(($#)) || set -- --numprocesses=2
exec .venv/bin/python -m pytest "$@"
