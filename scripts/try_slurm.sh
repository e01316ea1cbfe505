#!/usr/bin/env bash
# Run the Slurm lines of docs/recipes.md on a one-node Slurm of our own, on loopback, and compare with a lone run.
# Needs root, fsdpconv on PATH, and Debian's slurmctld, slurmd, slurm-client and munge.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
chmod 755 "$work"
cd "$work"
trap 'kill $(jobs -p) 2> /dev/null; wait; rm -rf "$work"' EXIT

head -c 1024 /dev/urandom > munge.key
chmod 600 munge.key
munged --foreground --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
    --pid-file "$work/munged.pid" --seed-file "$work/munged.seed" 2> munged.log &

export SLURM_CONF=$work/slurm.conf
host=$(hostname -s)
mkdir state spool
cat > slurm.conf <<CONF
ClusterName=trial
SlurmctldHost=$host(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmctldPort=16817
SlurmdPort=16818
AuthInfo=socket=$work/munge.socket
SlurmUser=root
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=$host NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=ALL Default=YES
CONF
sleep 1
slurmctld -D 2> slurmctld.log &
slurmd -D 2> slurmd.log &
for _ in $(seq 60); do
    [ "$(sinfo --noheader --format %t 2> /dev/null)" = idle ] && break
    sleep 1
done
[ "$(sinfo --noheader --format %t)" = idle ] || { tail ./*.log; exit 1; }

cp -r "$root/fixtures/example/checkpoint-100" checkpoint-500
fsdpconv to-safetensors checkpoint-500 expected --max-shard-size 2kb > /dev/null 2>&1
grep -E '^(srun|sbatch) ' "$root/docs/recipes.md" > lines
while read -r line; do
    line=${line/checkpoint-500 out/checkpoint-500 out --max-shard-size 2kb}
    timeout 120 bash -c "${line/#sbatch/sbatch --wait}" < /dev/null > job.log 2>&1 || { cat job.log; exit 1; }
    diff -r expected out
    rm -r out
    echo "ok on $(sinfo --version): $line"
done < lines
