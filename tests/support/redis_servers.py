"""Redis topologies for fault tests: a fault-injecting TCP proxy, a replica, and a Sentinel deployment."""

import contextlib
import select
import socket
import subprocess
import threading
import time

import redis

from tests.support.fleet import RedisServer, find_free_port, wait_until
from tests.support.programs import find_program_or_skip

PASSWORD = "p@ss-word"


class FaultInjectingProxy:
    """A TCP proxy to a local Redis port that can drop replies and blackhole connections.

    Args:
        target: The port. Assigning to the attribute redirects later connections.
        port_map: Replaces the port numbers in replies, so that a Sentinel's replies lead to other proxies.

    Attributes:
        should_drop_reply: Called with each request. If it returns true, Redis still gets the request, but the
            connection closes instead of delivering the reply.
    """

    def __init__(self, target, port_map=None):
        self.target, self._blackhole_flags, self._port_map = target, [], port_map or {}
        self.should_drop_reply = lambda request: False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def blackhole_connections(self):
        """Discard all further data on the open connections, as a NAT can, and return how many they are."""
        active_flags = [flag for flag in self._blackhole_flags if not flag.is_set()]
        for flag in active_flags:
            flag.set()
        return len(active_flags)

    def close(self):
        """Stop accepting connections."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._relay_connection, args=(self._listener.accept()[0],), daemon=True
                ).start()

    def _relay_connection(self, client_socket):
        blackholed, is_dropping_reply = threading.Event(), False
        self._blackhole_flags.append(blackholed)
        with (
            contextlib.suppress(OSError),
            client_socket,
            socket.create_connection(("127.0.0.1", self.target)) as server_socket,
        ):
            sockets = [client_socket, server_socket]
            for sock in sockets:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while client_socket in sockets:
                for readable in select.select(sockets, [], [])[0]:
                    data = readable.recv(1 << 16)
                    if blackholed.is_set():
                        if not data:
                            sockets.remove(readable)
                    elif not data or (readable is server_socket and is_dropping_reply):
                        sockets.clear()
                        break
                    elif readable is client_socket:
                        is_dropping_reply = is_dropping_reply or self.should_drop_reply(data)
                        server_socket.sendall(data)
                    else:
                        client_socket.sendall(self._rewrite_ports(data))
        self._blackhole_flags.remove(blackholed)

    def _rewrite_ports(self, reply):
        def encode_port(port):
            return b"$%d\r\n%d\r\n" % (len(str(port)), port)

        for port, mapped_port in self._port_map.items():
            reply = reply.replace(encode_port(port), encode_port(mapped_port))
        return reply


def start_replica(directory, port, *options):
    """Start a replica of `port` in `directory` with the extra `options`, and return it once it has synced."""
    directory.mkdir()
    server = RedisServer(directory, "--replicaof", "127.0.0.1", str(port), *options)
    wait_until(lambda: server.client.info("replication")["master_link_status"] == "up")
    return server


class SentinelDeployment:
    """A primary, two replicas and three Sentinels, which a `Fleet` accepts instead of a `RedisServer`."""

    def __init__(self, directory):
        self.servers, self.sentinels, self.proxies = [], [], []
        self.ports = [find_free_port() for _ in range(3)]
        self.url = self._build_url(self.ports)
        try:
            self._start_servers(directory)
        except BaseException:
            self.kill()
            raise

    def _start_servers(self, directory):
        options = ["--requirepass", PASSWORD, "--masterauth", PASSWORD, "--repl-diskless-sync-delay", "0"]
        for index in range(3):
            (directory / f"redis{index}").mkdir()
            replica_options = ["--replicaof", "127.0.0.1", str(self.servers[0].port)] if index else []
            url = "redis://:p%40ss-word@127.0.0.1:{port}/3"
            self.servers.append(RedisServer(directory / f"redis{index}", *options, *replica_options, url=url))
        self.clients = [
            redis.Redis("127.0.0.1", port, decode_responses=True, protocol=2, retry=None)
            for port in self.ports
        ]
        # Only the last Sentinel requires the password. The others would reject it.
        self.clients[2].connection_pool.connection_kwargs["password"] = PASSWORD
        wait_until(lambda: self._count_online_replicas(self.servers[0]) == 2)
        for port in self.ports:
            config_path = directory / f"sentinel{port}.conf"
            config_path.write_text(
                f"port {port}\nbind 127.0.0.1\nsentinel monitor main 127.0.0.1 {self.servers[0].port} 2\n"
                f"sentinel auth-pass main {PASSWORD}\nsentinel sentinel-pass {PASSWORD}\n"
                "sentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 5000\n"
                + (f"requirepass {PASSWORD}\n" if port == self.ports[2] else "")
            )
            command = [
                find_program_or_skip("redis-server"),
                config_path,
                "--sentinel",
                "--logfile",
                f"sentinel{port}.log",
            ]
            self.sentinels.append(subprocess.Popen(command, cwd=directory))
        self.wait_until_stable()

    @property
    def primary(self):
        port = self.clients[1].sentinel_get_master_addr_by_name("main")[1]
        return next(server for server in self.servers if server.port == port)

    @property
    def replicas(self):
        primary = self.primary
        return [server for server in self.servers if server is not primary]

    def start_proxies(self):
        """Start a proxy for each server and Sentinel, and return a URL through them, for clients only."""
        self.proxies = [FaultInjectingProxy(server.port) for server in self.servers]
        port_map = {proxy.target: proxy.port for proxy in self.proxies}
        self.proxies += [FaultInjectingProxy(port, port_map) for port in self.ports]
        return self._build_url(proxy.port for proxy in self.proxies[3:])

    def wait_until_stable(self):
        """Wait until the Sentinels agree and know each other, and the primary has both its replicas."""

        def is_stable():
            with contextlib.suppress(redis.ConnectionError):
                views = [client.sentinel_master("main") for client in self.clients]
                states = {
                    (view["port"], view["flags"], view["num-other-sentinels"], view["num-slaves"])
                    for view in views
                }
                return (
                    states == {(self.primary.port, "master", 2, 2)}
                    and self._count_online_replicas(self.primary) == 2
                )

        wait_until(is_stable)

    def fail_over(self):
        """Run a planned failover, and return the old primary, which is writable until it is demoted."""
        old_primary = self.primary

        def request_failover():
            with contextlib.suppress(redis.ResponseError):
                return self.clients[1].execute_command("SENTINEL", "FAILOVER", "main")

        wait_until(request_failover)
        wait_until(lambda: self.primary is not old_primary)
        return old_primary

    def kill_primary(self, lag_seconds=0):
        """Kill the primary, losing its last `lag_seconds` of writes, and return it after the failover."""
        old_primary, replicas = self.primary, self.replicas
        if lag_seconds:
            for replica in replicas:
                replica.client.config_set("masterauth", "wrong password")
            old_primary.client.client_kill_filter(_type="replica")
            time.sleep(lag_seconds)
        old_primary.kill()
        for replica in replicas:
            replica.client.config_set("masterauth", PASSWORD)
        wait_until(lambda: self.primary is not old_primary)
        return old_primary

    def kill(self):
        """Kill every server and Sentinel, and close the proxies."""
        for process in (*self.sentinels, *(server.process for server in self.servers)):
            process.kill()
            process.wait()
        for proxy in self.proxies:
            proxy.close()

    def _build_url(self, ports):
        return f"sentinel://:p%40ss-word@{','.join(f'127.0.0.1:{port}' for port in ports)}/main/3"

    def _count_online_replicas(self, server):
        return str(server.client.info("replication")).count("'online'")
