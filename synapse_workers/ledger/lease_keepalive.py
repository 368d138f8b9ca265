"""Keeps the leases of a worker that is alive but blocked, and so cannot send its own heartbeats.

`worker/watchdog.py` calls this from another process. `lua/sweep.lua` expires none of the worker's leases
while the key "synapse:vouched:WORKER" exists.
"""

from synapse_workers.redis_client.connections import get_endpoint

# ARGV[1] is the worker's name, and ARGV[2] the duration in milliseconds. Returns nothing.
# Redis allows DEL at maxmemory, and then allows the script's later writes too.
_KEEPALIVE_SCRIPT = """
local keepalive_key, redis_time = 'synapse:vouched:' .. ARGV[1], redis.call('TIME')
redis.call('DEL', keepalive_key)
redis.call('SET', keepalive_key, 1, 'PX', ARGV[2])
for _, worker_json in ipairs(redis.call('ZRANGE', 'synapse:workers', 0, -1)) do
  if cjson.decode(worker_json).name == ARGV[1] then
    redis.call('ZADD', 'synapse:workers', 'GT', (redis_time[1] + 1) * 1000 + ARGV[2], worker_json)
  end
end
"""


def keep_leases_alive(url: str, worker_name: str, lease_seconds: float) -> None:
    """Keep `worker_name` listed in the Redis at `url`, and its leases valid, for another `lease_seconds`.

    Raises:
        redis.RedisError: Redis is unreachable, or rejected the script.
    """
    with get_endpoint(url).create_client(timeout_seconds=max(lease_seconds / 4, 1)) as client:
        client.eval(_KEEPALIVE_SCRIPT, 0, worker_name, round(lease_seconds * 1000))
