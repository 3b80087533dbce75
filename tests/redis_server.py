"""A real Redis or Valkey server on the loopback address."""

import select
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis


def free_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]


class RedisServer:
    """`with RedisServer(folder) as server`. With `tls` it makes itself a certificate.

    That is for 127.0.0.1, or for the name that `tls` gives, as in "DNS:elsewhere".
    """

    def __init__(self, folder, password=None, tls=False, flags=""):
        self._flags, self._certified = flags.split(), "IP:127.0.0.1" if tls is True else tls
        self.port, self._folder, self._password = free_port(), Path(folder), password
        self.certificate = self._folder / "certificate.pem" if tls else None
        self.url = f"redis{'s' if tls else ''}://127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        assert program, "redis-server is missing. scripts/test.sh installs it."
        command = [program, "--bind", "127.0.0.1", "--save", "", "--dir", self._folder]
        command += ["--requirepass", self._password] if self._password else []
        command += self._tls_flags() if self.certificate else ["--port", str(self.port)]
        command += self._flags
        log = self._folder / "redis.log"
        with log.open("w") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        while "Ready to accept connections" not in log.read_text():
            assert self._process.poll() is None, log.read_text()
            time.sleep(0.01)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def stall(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def client(self):
        tls = {"ssl": True, "ssl_cert_reqs": "none"} if self.certificate else {}
        return redis.Redis("127.0.0.1", self.port, password=self._password, protocol=2, **tls)

    def _tls_flags(self):
        key = self._folder / "key.pem"
        request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test"
        names = ["-addext", f"subjectAltName={self._certified}"]
        files = ["-keyout", key, "-out", self.certificate]
        subprocess.run([*request.split(), *names, *files], check=True, capture_output=True)
        flags = f"--port 0 --tls-port {self.port} --tls-auth-clients no".split()
        return [*flags, "--tls-cert-file", self.certificate, "--tls-key-file", key]


@contextmanager
def redis_cluster(folder, count=3, tls=False, flags=""):
    """Gives its servers, which have equal shares of the slots."""
    with ExitStack() as stack:
        servers, buses = [], [free_port() for _ in range(count)]
        for i, bus in enumerate(buses):
            (own := Path(folder, f"node{i}")).mkdir(parents=True)
            joining = f"--cluster-enabled yes --cluster-port {bus} --cluster-announce-ip 127.0.0.1"
            joining += f" --tls-cluster yes --tls-ca-cert-file {own}/certificate.pem" * bool(tls)
            server = stack.enter_context(RedisServer(own, tls=tls, flags=f"{joining} {flags}"))
            slots = 16384 * i // count, 16384 * (i + 1) // count - 1
            server.client().execute_command("CLUSTER", "SET-CONFIG-EPOCH", i + 1)
            server.client().execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            for other, its_bus in zip(servers, buses, strict=False):
                server.client().execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, its_bus)
            servers.append(server)
        eventually(
            lambda: all(x.client().cluster("INFO")["cluster_state"] == "ok" for x in servers)
        )
        yield servers


def eventually(condition, patience=60):
    """Polls until `condition()` is true. `patience`, in seconds, only ends a test that fails."""
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.05)


class Endpoint:
    """`with Endpoint(server) as endpoint`: one address for whichever server is `endpoint.server`.

    As with a name in the DNS or a load balancer, open connections stay where they are.
    """

    def __init__(self, server):
        self.server = server
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        address = "127.0.0.1", self.server.port
        with client, suppress(OSError), socket.create_connection(address) as server:
            other_end = {client: server, server: client}
            while True:
                for source in select.select([client, server], [], [])[0]:
                    if not (data := source.recv(2**16)):
                        return
                    other_end[source].sendall(data)
