#!/bin/bash
#SBATCH --job-name=verl-opd
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# Trains on all nodes of a Slurm job, and requeues the job at its time limit:
#
#     sbatch [SLURM OPTIONS] scripts/train.sbatch OVERRIDE...
#
# Submit it with the environment active, from a folder that every node sees. It also reads these variables.
: "${RAY_START_SECONDS:=300}" # for all nodes to join
: "${RAY_START_OPTIONS:=}"    # more words for each `ray start`
: "${RAY_HEAD_IP:=}"          # at which the others reach this node; by default, Ray chooses
: "${MAX_REQUEUES:=20}"       # a job that is too short for one step would otherwise return for ever

say() { echo "train.sbatch: $*" >&2; }
fail() { say "$@"; exit 1; }

[[ $SLURM_JOB_ID && $# -gt 0 ]] || fail "Submit it with a launch's overrides: sbatch scripts/train.sbatch OVERRIDE..."
[[ $RAY_START_SECONDS$MAX_REQUEUES =~ ^[0-9]+$ ]] || fail "Set RAY_START_SECONDS and MAX_REQUEUES to whole numbers."
for argument; do
    if [[ $argument =~ ^\+*trainer\.resume_mode=.?(disable|resume_path) ]]; then
        fail "With $argument, a requeued job would go back to the same step. Leave it out."
    fi
done

# The id of an array's last task is also that of the whole array.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
launch='' received='' was_ended='' was_requeued=''

requeue() {
    [[ -z $was_requeued ]] || return 0
    was_requeued=1
    if ((${SLURM_RESTART_COUNT:-0} >= MAX_REQUEUES)); then
        say "The job is not requeued, since MAX_REQUEUES=$MAX_REQUEUES. Submit it again to go on."
        return
    fi
    say "$1 Requeueing the job."
    scontrol requeue "$job" || fail "Slurm did not requeue the job. Submit it again to go on."
}
requeue_if_timed_out() {
    if [[ $(scontrol show job "$job") =~ JobState=(COMPLETING|TIMEOUT)\ Reason=TimeLimit ]]; then
        requeue "The time ran out before the save had ended. Ask for more notice with sbatch's --signal."
    fi
}

# Slurm's notice is USR1, and reaches only this script. Its TERM ends the job, and reaches Ray too.
pass_on() {
    received=${received:-$1}
    [[ $1 == USR1 ]] || was_ended=1
    [[ $launch ]] || return 0
    kill -s "$1" "$launch" 2>/dev/null
    [[ $1 == USR1 ]] || requeue_if_timed_out # now, since SIGKILL may come before the launch has ended
}
end_children() {
    local children
    mapfile -t children < <(jobs -pr)
    ((${#children[@]} == 0)) || kill "${children[@]}" 2>/dev/null # srun ends its step, and nothing else
    until wait; do :; done
}
trap 'pass_on USR1' USR1
trap 'pass_on TERM' TERM INT
trap end_children EXIT

require_no_signal() {
    [[ -z $was_ended ]] || exit 143
    [[ -z $received ]] || fail "The time limit's notice came before Ray had started. Raise sbatch's --time."
}

steps=()
start_ray() {
    local count=$1 place=$2 options
    shift 2
    read -ra options <<<"$RAY_START_OPTIONS"
    # Slurm names the GPUs in both CUDA's and ROCm's variable, and verl refuses that.
    srun --nodes="$count" --ntasks="$count" "$place" --overlap --cpu-bind=none --kill-on-bad-exit=1 \
        env -u ROCR_VISIBLE_DEVICES ray start --block --disable-usage-stats "$@" "${options[@]}" &
    steps+=($!)
}

COUNT_NODES='
import sys, time, ray
ray.init(logging_level="error")
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(1)
'
await_nodes() {
    local probe='' step
    while true; do
        require_no_signal
        for step in "${steps[@]}"; do
            kill -0 "$step" 2>/dev/null || fail "Ray did not start on a node. Its message is above."
        done
        if [[ -z $probe ]] || ! kill -0 "$probe" 2>/dev/null; then
            [[ $probe ]] && wait "$probe" && return
            python -c "$COUNT_NODES" "$1" >/dev/null 2>&1 &
            probe=$!
        fi
        if ((SECONDS > RAY_START_SECONDS)); then
            fail "Ray at $RAY_ADDRESS did not have $1 node(s) after $RAY_START_SECONDS s." \
                "Set RAY_HEAD_IP to an address that all nodes reach, or raise RAY_START_SECONDS."
        fi
        sleep 0.1
    done
}

if [[ -z $RAY_HEAD_IP ]]; then
    RAY_HEAD_IP=$(python -c 'import ray; print(ray.util.get_node_ip_address())') ||
        fail "python cannot import Ray. Activate the environment, and then submit the job."
fi
nodes=$SLURM_JOB_NUM_NODES
port=$((20000 + SLURM_JOB_ID % 10000)) # above those of Ray's workers, and not that of a Ray that another job left
host=$RAY_HEAD_IP
[[ $host != *:* ]] || host="[$host]"
export RAY_ADDRESS=$host:$port PYTHONUNBUFFERED=1

start_ray 1 --nodelist="$SLURMD_NODENAME" --head --node-ip-address="$RAY_HEAD_IP" --port="$port"
await_nodes 1
if ((nodes > 1)); then
    start_ray $((nodes - 1)) --exclude="$SLURMD_NODENAME" --address="$RAY_ADDRESS"
    await_nodes "$nodes"
fi
say "Ray has $nodes node(s). This is start $((${SLURM_RESTART_COUNT:-0} + 1)) of job $SLURM_JOB_ID."

# Hydra takes the last value of a key, and wants all overrides side by side. So ours go just before the user's first.
flags=()
while [[ $# -gt 0 && ($1 == -* || ($1 != *=* && $1 != '~'*)) ]]; do
    flags+=("$1")
    shift
done
python -m verl.trainer.main_ppo "${flags[@]}" "trainer.nnodes=$nodes" \
    ${SLURM_GPUS_ON_NODE:+"trainer.n_gpus_per_node=$SLURM_GPUS_ON_NODE"} "$@" &
launch=$!
[[ -z $received ]] || pass_on "$received"
while kill -0 "$launch" 2>/dev/null; do wait "$launch"; done # a signal cuts a wait short
wait "$launch"
status=$?
launch=''
end_children

if [[ $received == USR1 && -z $was_ended ]] && ((status == 138)); then # the launch's status after a stop for USR1
    requeue "The run has stopped for the time limit."
elif ((status != 0)); then
    requeue_if_timed_out
fi
exit "$status"
