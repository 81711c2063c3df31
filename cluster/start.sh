#!/usr/bin/env bash
# Start one part of a Dask cluster for scribe-dist. Further arguments go to Dask.
#
#   cluster/start.sh scheduler FILE    writes its address to FILE
#   cluster/start.sh worker FILE       joins the scheduler whose address is in FILE
#
# Whoever can reach a Dask port can run code as you, so both listen on loopback unless
# SCRIBE_HOST names another address of this machine. No dashboard is served.
set -euo pipefail

usage="usage: $0 scheduler|worker FILE [Dask's options]"
role="${1:?$usage}"
common=(--scheduler-file "${2:?$usage}" --host "${SCRIBE_HOST:-127.0.0.1}"
    --no-dashboard --dashboard-address 127.0.0.1:0)

case "$role" in
    scheduler) exec dask scheduler "${common[@]}" --port 0 "${@:3}" ;;
    # One process with a thread per core: it drives all of the machine's GPUs with pmap.
    worker) exec dask worker "${common[@]}" --nworkers 1 "${@:3}" ;;
    *) echo "$usage" >&2; exit 2 ;;
esac
