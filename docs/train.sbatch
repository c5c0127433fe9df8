#!/bin/bash
# sbatch train.sbatch my_model/run.py --params params.yaml --model_dir /shared/run
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# torchrun passes the signal on, and gives the ranks this long to finish their step and save. Older ones give 30 seconds.
if torchrun --help | grep -- --shutdown-timeout >/dev/null; then grace=(--shutdown-timeout 270); fi

# In Slurm 22.05 to 23.11 srun does not inherit --cpus-per-task.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" --max-restarts 3 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head:${PORT:-29500}" \
    --signals-to-handle SIGTERM,SIGINT,SIGUSR1 "${grace[@]}" "$@" &
step=$!

# Slurm warns this script five minutes before the limit. The requeued job resumes from the checkpoint.
trap 'kill -USR1 "$step"; wait "$step"; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$step"
