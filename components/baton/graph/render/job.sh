set -euo pipefail

# Each of the graph's nodes takes a host. With fewer hosts than nodes, they share.
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
addresses=()
for n in "${!nodes[@]}"; do
  hosts[n]=${hosts[n % SLURM_JOB_NUM_NODES]}
  [[ -n ${nodes[n]} ]] || continue
  [[ $(scontrol show node "${hosts[n]}") =~ NodeAddr=([^[:space:]]+) ]]
  addresses+=("--set=nodes.${nodes[n]}.address=${BASH_REMATCH[1]}")
done

# Makes `command` run `baton` for node $1. MPI must see the job and not the step, or TensorRT-LLM
# could start no ranks of its own. The pipe is made anew, since Slurm's may not open by name.
# Slurm hands on the locked-memory limit of the host that submits, which is too low for RDMA.
command_for() {
  command=(
    srun --overlap --nodes=1 --ntasks=1 --nodelist="${hosts[$1]}" --chdir="${workdirs[$1]}"
    --mpi=none --export=ALL
    env -u SLURM_STEP_ID -u SLURM_STEPID SLURM_OVERLAP=1 SLURM_NODELIST="$SLURM_JOB_NODELIST"
    SLURM_TASKS_PER_NODE="$SLURM_JOB_CPUS_PER_NODE" PYTHONUNBUFFERED=1
    bash -c 'ulimit -S -l hard; exec "$@" < <(cat)' bash "${pythons[$1]}" -P -m baton
  )
}

signal_every_process() {
  scancel --signal=TERM "$SLURM_JOB_ID" || true
}

# A cancelled job's processes have all had the signal. Otherwise there is time to stop in order.
# shellcheck disable=SC2317,SC2329
stop() {
  trap '' TERM USR1
  stopped=true
  if [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
    command_for 0
    "${command[@]}" down --state-dir="$first_state_dir" </dev/null || signal_every_process
  fi
}

stopped=false
trap stop TERM USR1
for n in "${!nodes[@]}"; do
  echo "Starting ${nodes[n]:+the node }${nodes[n]:-the graph} on ${hosts[n]}"
  command_for "$n"
  "${command[@]}" up /dev/stdin ${nodes[n]:+"--node=${nodes[n]}" "${addresses[@]}"} \
    ${state_dirs:+"--state-dir=$state_dirs/${nodes[n]}"} <<<"$(graph)" &
done

status=0
wait -n || status=$?
if $stopped; then
  status=0
elif ((status != 0)); then
  signal_every_process
fi
until wait; do :; done
exit "$status"
