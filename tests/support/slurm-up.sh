# Sourced on both hosts of a two-host cluster. Host 0 returns once Slurm is ready, and host 1 stays as a worker.
# Slurm's names for the nodes are padded, have two prefixes, and are given in $1 and $2.
state=/run/cluster/slurm
export SLURM_CONF=$state/slurm.conf
if [ "$HOST" = 1 ]; then
  until [ -e $state/started ]; do sleep 0.05; done
  slurmd -N "$2"
  exit
fi
mkdir -p $state/saved "$state/$1" "$state/$2"
cat >$SLURM_CONF <<END
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket=$state/munge
StateSaveLocation=$state/saved
SlurmdSpoolDir=$state/%n
SlurmdPidFile=$state/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName=$1 NodeHostname=node0 NodeAddr=10.0.0.1 CPUs=8
NodeName=$2 NodeHostname=node1 NodeAddr=10.0.0.2 CPUs=8
PartitionName=all Nodes=ALL Default=YES
END
echo CgroupPlugin=cgroup/v1 >$state/cgroup.conf
mungekey --create --keyfile $state/key
munged --force --key-file $state/key --socket $state/munge --pid-file $state/munge.pid \
  --log-file $state/munge.log --seed-file $state/munge.seed
slurmctld
touch $state/started
slurmd -N "$1"
for _ in $(seq 200); do [ "$(sinfo -h -t idle -o %D)" = 2 ] && break; sleep 0.1; done
