#!/usr/bin/env bash
exec "$(dirname "$0")/run.sh" bench --generation gaudi3 "$@"
