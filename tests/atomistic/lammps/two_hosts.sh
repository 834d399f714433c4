#!/usr/bin/env bash
# Runs a command on two ranks, the second in namespaces of its own, joined by a virtual cable.
# The caller has made namespaces for the first, so nothing here touches the system's network.
set -euo pipefail
hostname first
unshare --net --uts sleep 900 &
second=$!
agent=$(mktemp)
trap 'kill $second; rm $agent' EXIT
until [ "$(readlink /proc/$second/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
there="nsenter --target $second --net --uts"
ip link add near type veth peer name far netns $second
ip address add 10.9.0.1/24 dev near && ip link set near up && ip link set lo up
$there sh -c 'hostname second; ip address add 10.9.0.2/24 dev far; ip link set far up; ip link set lo up'
printf '#!/bin/sh\nshift\nexec %s sh -c "$*"\n' "$there" > "$agent" && chmod +x "$agent"
mpirun --allow-run-as-root --bind-to none --host 10.9.0.1,10.9.0.2 --prtemca plm_ssh_agent "$agent" \
  --mca pml ob1 --mca btl self,tcp -x PYTHONPATH -x PATH -n 2 "$@"
echo "$(awk '/near:/ {print $2 + $10}' /proc/net/dev) bytes crossed"
