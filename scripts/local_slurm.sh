#!/usr/bin/env bash
# A one-node Slurm on loopback, for trying `mqjax sweep --slurm`. Run it as root, after
# `apt-get install slurm-wlm munge`. It keeps all of its state in DIR and runs until stopped:
#
#   scripts/local_slurm.sh DIR &
#   export SLURM_CONF=DIR/slurm.conf
set -euo pipefail
dir=$(realpath -m "${1:?usage: local_slurm.sh DIR}")
mkdir -p "$dir"/{state,spool}
node=$(hostname -s)

cat > "$dir/slurm.conf" <<CONF
ClusterName=local
SlurmctldHost=$node(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
# A requeued task waits for its credential to expire: two minutes by default.
AuthInfo=socket=$dir/munge.socket,cred_expire=10
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd.pid
JobCompType=jobcomp/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SchedulerParameters=sched_interval=2
NodeName=$node NodeAddr=127.0.0.1 CPUs=$(nproc) RealMemory=$(free -m | awk '/^Mem/ {print $2}')
# A job in "urgent" pre-empts those in the others, in each of the ways that sites choose.
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
JobRequeue=0
PartitionName=DEFAULT Nodes=$node MaxTime=INFINITE State=UP
PartitionName=local Default=YES
PartitionName=grace GraceTime=60
PartitionName=cancel PreemptMode=CANCEL
PartitionName=cancel-grace PreemptMode=CANCEL GraceTime=60
PartitionName=urgent PriorityTier=2 PreemptMode=OFF
PartitionName=hidden Hidden=YES MaxTime=30
CONF
export SLURM_CONF="$dir/slurm.conf"

trap 'kill $(jobs -p) 2>/dev/null' EXIT
[ -f "$dir/munge.key" ] || mungekey --create --keyfile "$dir/munge.key"
munged --foreground --force --key-file "$dir/munge.key" --socket "$dir/munge.socket" \
    --pid-file "$dir/munged.pid" --seed-file "$dir/munged.seed" 2> "$dir/munged.log" &
until [ -S "$dir/munge.socket" ]; do sleep 0.1; done
slurmctld -D &> "$dir/slurmctld.log" &
slurmd -D &> "$dir/slurmd.log" &
echo "Slurm is starting. To use it: export SLURM_CONF=$SLURM_CONF"
wait
