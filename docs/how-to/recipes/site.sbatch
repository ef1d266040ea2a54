#!/bin/bash
# A site as a Slurm job that queues itself again before each time limit: sbatch site.sbatch KIT
#SBATCH --job-name=ccwf-site
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

ccwf site "$1" &
daemon=$!

# At the time limit Slurm signals every process, and a job process that dies under a live daemon counts as a crash.
# So stop the daemon first. It stops its jobs in a way that lets them go on.
trap 'kill -TERM $daemon; wait $daemon; scontrol requeue "$SLURM_JOB_ID"' USR1
wait $daemon
