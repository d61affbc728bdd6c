#!/bin/sh
# Starts vllm-router over Parkade replicas. Flags after the URLs are the router's own, and override those below.
set -eu

case "${1:-}" in
  http://* | https://*) ;;
  *) echo "usage: router.sh http://HOST:PORT... [vllm-router's flags]" >&2; exit 2 ;;
esac

# The router retries a 503 on the replica that gave it, unless that replica's circuit breaker is open. So one refusal
# opens the breaker, for the shortest time allowed: a second. The retries span more than that, so that a request which
# finds every breaker open still reaches a replica.
step_aside="--cb-failure-threshold 1 --cb-success-threshold 1 --cb-timeout-duration-secs 1"
retries="--retry-max-retries 4 --retry-initial-backoff-ms 100 --retry-backoff-multiplier 4"

# A conversation leaves its cache only for a replica with this many fewer requests. The default, 64, suits a data centre.
balance="--balance-abs-threshold 8"

health="--worker-startup-check-interval 1 --health-check-interval-secs 2 --health-success-threshold 1"

# By default it lets pages from any site call it. No page has this origin.
no_pages="--cors-allowed-origins http://none.invalid"

# shellcheck disable=SC2086
exec vllm-router --host 127.0.0.1 --port 30000 --prometheus-host 127.0.0.1 --prometheus-port 29000 \
  --policy cache_aware $step_aside $retries $balance $health $no_pages --worker-urls "$@"
