#!/usr/bin/env bash
# Makes NVIDIA's TensorRT-LLM image fit to run Baton with no shell. launch/Dockerfile runs it.
# Usage: prepare-trtllm-image.sh [ROOT], where ROOT stands in for `/`.
set -euo pipefail

root=${1:-}
machine=$(uname -m)
nixl=/opt/nvidia/nvda_nixl

# The image's Open MPI 5 often cannot spawn the engine's ranks, so its Open MPI 4 takes over.
# On Arm its PyTorch needs version 5, and the worker sets the variables that make that one work.
mpi=/opt/hpcx/ompi
if [[ $machine == x86_64 && -d $root/opt/hpcx/ompi4 ]]; then
  mpi=/opt/hpcx/ompi4
fi
ln -s "$mpi" "$root/opt/baton/mpi"
# HPC-X's defaults would hold the worker to one core, and leave ranks no transport but UCX.
settings=$root$mpi/etc/openmpi-mca-params.conf
sed -i -E -e 's/^\s*hwloc_base_binding_policy\s*=.*/hwloc_base_binding_policy = none/' \
  -e '/^\s*btl\s*=\s*self\s*$/d' "$settings"
if [[ $mpi == */ompi4 ]]; then # it would refuse to spawn as many ranks as a pod has cores
  printf '\nrmaps_base_oversubscribe = 1\n' >>"$settings"
fi

# The image names these folders only in its shells' start-up files. They go before HPC-X's own UCX.
printf '%s\n' "$nixl/lib/$machine-linux-gnu" "$nixl/lib64" /usr/local/ucx/lib \
  /usr/local/tensorrt/lib /usr/local/cuda/lib64 >"$root/etc/ld.so.conf.d/00-baton.conf"
ldconfig -r "$root/"

# The same holds for NIXL's Python bindings. They must win over PyPI's, which Baton's requirements
# bring, because those load a second UCX that crashes beside the one in the image's PyTorch.
bindings=$root$nixl/lib/python3/dist-packages
packages=$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
if [[ -d $bindings ]]; then
  echo "import sys; sys.path.insert(0, '$bindings')" >"$packages/baton-nixl.pth"
fi

# Triton finds CUDA through the image's variables, which a rank that starts over ssh lacks.
triton=$packages/triton/backends/nvidia
for file in include/cuda.h bin/ptxas bin/cuobjdump bin/nvdisasm; do
  if [[ -d $triton && ! -e $triton/$file ]]; then
    mkdir -p "$triton/${file%/*}"
    ln -sf "$root/usr/local/cuda/$file" "$triton/$file"
  fi
done

# What pip keeps to as it installs Baton: the image's own PyTorch, and TensorRT-LLM's pins.
pin() { python3 -c "from importlib.metadata import version; print('$1==' + version('$1'))"; }
engine=$(pin tensorrt-llm)
{
  pin torch
  echo "$engine"
  # An image of another release has pins of its own.
  if grep -qxF "$engine" "$root/opt/baton/constraints-trtllm.txt"; then
    echo "--constraint constraints-trtllm.txt"
  fi
} >"$root/opt/baton/requirements.txt"
