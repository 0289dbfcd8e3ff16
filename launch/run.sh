#!/usr/bin/env bash
# Install Baton if needed and serve the split graph. Arguments go to `baton up`.
set -euo pipefail

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
"$root/launch/setup.sh"
exec "$root/.venv/bin/baton" up "$root/graphs/disagg.yaml" "$@"
