#!/usr/bin/env bash
# Install Baton if needed and run its tests. Arguments go to pytest, run from the checkout's root.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
launch/setup.sh dev
exec .venv/bin/python -m pytest "$@"
