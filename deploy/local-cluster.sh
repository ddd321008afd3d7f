#!/usr/bin/env bash
# A Dask cluster on this machine that stays until Ctrl-C, so that jobs find their workers warm.
#   deploy/local-cluster.sh [cpu|gpu] [PORT]
#   jfmerge run INPUT -o DIR --scheduler tcp://127.0.0.1:8786
# Activate the environment that has jfmerge first, or name its interpreter in PYTHON.
# It binds 127.0.0.1 only. Every user of this machine can reach it, and can run code through it.
set -euo pipefail
device=${1:-cpu}
port=${2:-8786}
python=${PYTHON:-python3}
loopback=(--host 127.0.0.1 --dashboard-address 127.0.0.1:0)

case $device in
    cpu) worker=(worker --nthreads 1) ;;
    gpu) worker=(cuda worker) ;;
    *) echo "usage: $0 [cpu|gpu] [PORT]" >&2; exit 2 ;;
esac

trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT
"$python" -m dask scheduler "${loopback[@]}" --no-dashboard --port "$port" &
# Blocks share arrays, so Dask would overrate them and spill for nothing.
"$python" -m dask "${worker[@]}" "tcp://127.0.0.1:$port" "${loopback[@]}" --no-dashboard \
    --memory-limit 0 &
wait -n
