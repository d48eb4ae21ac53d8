#!/bin/bash
# A real Slurm of two nodes, node01 and node02, and a login host, ctl, each in a network namespace of its own.
# It needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
#
#   rig.sh FOLDER up | down | on HOST COMMAND...
set -euo pipefail
folder=$1 action=$2
shift 2
prefix=$(basename "$folder")
export SLURM_CONF=$folder/slurm.conf

on() {
  exec ip netns exec "$prefix-$1" unshare --uts --mount \
    sh -c 'hostname "$2"; mount --bind "$1" /etc/hosts; shift 2; exec "$@"' sh "$folder/hosts" "$@"
}

# Each daemon has a PID namespace, so that ending it ends its jobs, and a time limit, in case nobody does.
daemon() {
  local host=$1 name=$2
  shift 2
  on "$host" setsid timeout -s KILL 1800 unshare --pid --fork --mount-proc --kill-child \
    bash -c '"$@" & wait' bash "$@" >"$folder/$name.out" 2>&1 </dev/null &
  echo $! >>"$folder/daemons"
}

await() {
  for _ in $(seq 600); do
    if ("$@") 2>/dev/null; then return; fi
    sleep 0.1
  done
  tail "$folder"/*.out >&2
  return 1
}

controller_listens() { [ -n "$(on ctl ss -Hltn sport = :6817)" ]; }
nodes_are_idle() { [ "$(on ctl sinfo --noheader --states=idle --format='%D %t')" = "2 idle" ]; }

configure() {
  mkdir "$folder"/{state,node01,node02}
  printf '127.0.0.1 localhost\n10.77.0.1 ctl\n10.77.0.11 node01\n10.77.0.12 node02\n' >"$folder/hosts"
  (umask 077 && head -c 1024 /dev/urandom >"$folder/munge.key")
  cat >"$SLURM_CONF" <<CONF
ClusterName=rig
SlurmctldHost=ctl
SlurmUser=root
# A requeued job waits for its credential to expire.
AuthInfo=socket=$folder/munge.sock,cred_expire=5
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/%n
SlurmctldPidFile=$folder/state/slurmctld.pid
SlurmdPidFile=$folder/%n/slurmd.pid
PlugStackConfig=/dev/null
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
ReturnToService=2
GresTypes=gpu
NodeName=node[01-02] CPUs=8 RealMemory=8000 Gres=gpu:2
PartitionName=debug Nodes=ALL Default=YES MaxTime=60 State=UP
PartitionName=long Nodes=ALL State=UP
PartitionName=generous Nodes=ALL DefCpuPerGPU=3 State=UP
CONF
  mknod "$folder/gpu0" c 1 3 # copies of /dev/null stand in for GPUs
  mknod "$folder/gpu1" c 1 3
  echo "Name=gpu File=$folder/gpu[0-1]" >"$folder/gres.conf"
  echo CgroupPlugin=cgroup/v1 >"$folder/cgroup.conf" # unused, but slurmd would look in /sys, which ip netns hides
}

connect() {
  for host in ctl node01 node02; do
    ip netns add "$prefix-$host"
    ip -n "$prefix-$host" link set lo up
  done
  ip -n "$prefix-ctl" link add br0 up type bridge
  ip -n "$prefix-ctl" address add 10.77.0.1/24 dev br0
  for number in 1 2; do
    ip -n "$prefix-ctl" link add "to$number" type veth peer name eth0 netns "$prefix-node0$number"
    ip -n "$prefix-ctl" link set "to$number" master br0 up
    ip -n "$prefix-node0$number" address add "10.77.0.1$number/24" dev eth0
    ip -n "$prefix-node0$number" link set eth0 up
  done
}

case $action in
up)
  configure
  connect
  daemon ctl munged munged --foreground --socket="$folder/munge.sock" --key-file="$folder/munge.key" \
    --pid-file="$folder/state/munged.pid" --seed-file="$folder/state/munged.seed"
  await test -S "$folder/munge.sock"
  daemon ctl slurmctld slurmctld -D -c
  await controller_listens
  for node in node01 node02; do daemon "$node" "$node" slurmd -D -N "$node"; done
  await nodes_are_idle
  ;;
on) on "$@" ;;
down)
  for pid in $(cat "$folder/daemons" 2>/dev/null); do
    if grep -qsa -- --kill-child "/proc/$pid/cmdline"; then kill -KILL -- "-$pid"; fi
  done
  for host in node01 node02 ctl; do ip netns delete "$prefix-$host" 2>/dev/null || true; done
  ;;
esac
