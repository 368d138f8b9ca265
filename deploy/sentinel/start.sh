#!/bin/sh
# start.sh redis|sentinel [OPTION...]: starts one server of a replica set whose primary is named "synapse".
# PEERS lists every host of the set, SELF is this host, and REDISCLI_AUTH is their shared password.
set -eu
kind=$1
shift
: "${DATA:=/data}" "${REDIS_PORT:=6379}" "${SENTINEL_PORT:=26379}"

# Prints the primary's host. The peers are queried first, because this host's Sentinel may have missed a failover.
find_primary() {
  for peer in $(printf '%s\n' $PEERS | grep -vxF "$SELF") "$SELF"; do
    reply=$(timeout 3 redis-cli -h "$peer" -p "$SENTINEL_PORT" sentinel get-master-addr-by-name synapse 2>/dev/null) || continue
    # A valid reply is a host and then the port. Anything else is an error.
    if [ "$(echo "$reply" | tail -n 1)" = "$REDIS_PORT" ]; then
      echo "$reply" | head -n 1
      return
    fi
  done
  return 1
}

if [ "$kind" = sentinel ]; then
  # Sentinel stores its state in this file, so it is written only once. A new set's primary is its first host.
  if [ ! -f "$DATA/sentinel.conf" ]; then
    primary=$(find_primary || echo "${PEERS%% *}")
    # Sentinel otherwise discovers replicas only from the primary, every ten seconds. An undiscovered replica would
    # keep following a dead primary, and the new primary would reject writes for lack of a replica.
    (umask 077 && cat >"$DATA/sentinel.conf") <<END
requirepass $REDISCLI_AUTH
sentinel resolve-hostnames yes
sentinel announce-hostnames yes
sentinel announce-ip $SELF
sentinel monitor synapse $primary $REDIS_PORT 2
$(for peer in $PEERS; do [ "$peer" = "$primary" ] || echo "sentinel known-replica synapse $peer $REDIS_PORT"; done)
sentinel auth-pass synapse $REDISCLI_AUTH
sentinel down-after-milliseconds synapse 5000
sentinel failover-timeout synapse 30000
END
  fi
  exec redis-server "$DATA/sentinel.conf" --sentinel --port "$SENTINEL_PORT" "$@"
fi

until primary=$(find_primary); do sleep 1; done
[ "$primary" = "$SELF" ] || set -- --replicaof "$primary" "$REDIS_PORT" "$@"
# A primary that is partitioned from its replicas rejects writes, because a failover would lose them.
exec redis-server "$(dirname "$0")/redis.conf" --port "$REDIS_PORT" --replica-announce-ip "$SELF" \
  --requirepass "$REDISCLI_AUTH" --masterauth "$REDISCLI_AUTH" --min-replicas-to-write 1 "$@"
