"""A PostgreSQL and a PgBouncer of a test's own, on loopback, to restart or to starve."""

import os
import random
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
import sqlalchemy

from tests.support import missing

# Neither program runs as root.
_USER = "postgres" if hasattr(os, "geteuid") and os.geteuid() == 0 else None


def _program(name):
    debian = ["/usr/sbin", *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin")))]
    found = shutil.which(name) or shutil.which(name, path=os.pathsep.join(reversed(debian)))
    return found or missing(f"needs the program {name}")


def _free_port():
    """Below those that the system hands out, which another test could get before it is used."""
    for port in random.SystemRandom().sample(range(20_000, 32_000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("No port is free.")


@contextmanager
def _folder():
    with TemporaryDirectory() as folder:
        if _USER:
            shutil.chown(folder, _USER)
        yield Path(folder)


@contextmanager
def own_postgres():
    """Gives its URL, and a function that restarts it."""
    initdb, pg_ctl, port = _program("initdb"), _program("pg_ctl"), _free_port()
    with _folder() as folder:

        def run(*command):
            options = {"user": _USER, "cwd": folder, "stdout": subprocess.DEVNULL}
            done = subprocess.run([*command, "-D", folder / "data"], timeout=120, **options)
            assert done.returncode == 0, [log.read_text() for log in folder.glob("log")]

        run(initdb, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        listening = "-l", folder / "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}"
        run(pg_ctl, "start", *listening)
        try:
            url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
            yield url, lambda: run(pg_ctl, "restart", *listening)
        finally:
            run(pg_ctl, "stop", "-m", "immediate")


@contextmanager
def pgbouncer(url, **settings):
    """The same database's URL through a pooler, by default in transaction mode."""
    program, to, port = _program("pgbouncer"), sqlalchemy.make_url(url), _free_port()
    with _folder() as folder:
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": port,
            "unix_socket_dir": "",
            "auth_type": "trust",
            "auth_file": folder / "users",
            "pool_mode": "transaction",
            "server_round_robin": 1,  # or a lone client would always get the same session
            "query_wait_timeout": 0,  # so that only the ledger can end a wait
        } | settings
        lines = ["[databases]", f"* = host={to.host} port={to.port or 5432}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (folder / "ini").write_text("\n".join(lines) + "\n")
        (folder / "users").write_text(f'"{to.username}" "{to.password or ""}"\n')
        pooled = to.set(host="127.0.0.1", port=port).render_as_string(False)
        with subprocess.Popen([program, "-q", folder / "ini"], user=_USER) as process:
            try:
                while not _answers(pooled):
                    assert process.poll() is None
                    time.sleep(0.02)
                yield pooled
            finally:
                process.kill()


def _answers(url):
    try:
        psycopg.connect(url).close()
    except psycopg.OperationalError as error:
        if "refused" not in str(error):
            raise
        return False
    return True
