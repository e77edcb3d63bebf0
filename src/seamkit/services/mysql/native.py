"""Runs MySQL as a local process, from a copy of a data folder that is initialised once."""

from contextlib import suppress
from pathlib import Path

from seamkit.services.mysql import MySQLConfig
from seamkit.spi import Command, Launch
from seamkit.spi.launch import store_in_cache

#: The server's options. compose/mysql.yaml has the same list.
OPTIONS = (
    "--character-set-server=utf8mb4",  # MySQL's own default, which conda-forge's build changes.
    "--skip-log-bin",
    "--mysqlx=0",
    "--max-connections=300",
    "--default-time-zone=+00:00",
    "--innodb-flush-method=nosync",
    "--innodb-flush-log-at-trx-commit=2",
    "--innodb-doublewrite=0",
    "--innodb-use-native-aio=0",
    "--innodb-redo-log-capacity=16M",
    "--performance-schema-consumer-events-statements-history-long=1",
)
_ZONES = Path("/usr/share/zoneinfo")
#: Options that must be the same when the folder is made as when it is served.
_FIXED_AT_INITIALISATION = ("--lower_case_table_names", "--innodb_page_size")


def prepare(launch: Launch, config: MySQLConfig) -> Command:
    """Give the launch its data folder, and return the server's command."""
    program = launch.program("mysqld").resolve()
    fixed = [
        option
        for option in config.options
        if "--" + option[2:].split("=")[0].replace("-", "_") in _FIXED_AT_INITIALISATION
    ]
    cached = launch.cached("mysql-data", program, program.stat().st_mtime_ns, OPTIONS, fixed)
    server = [str(program), "--no-defaults", *OPTIONS, "--skip-name-resolve"]
    if not cached.is_dir():
        fresh = launch.folder / "fresh"
        zones = launch.write("zones.sql", _time_zones(launch))
        launch.run([*server, *fixed, "--initialize-insecure", f"--datadir={fresh}", f"--init-file={zones}"])
        (fresh / "auto.cnf").unlink()  # Each server makes its own id.
        against_a_power_cut = 'find "$0" -type f -exec sync {} +'
        store_in_cache(launch, fresh, cached, "sh", "-c", against_a_power_cut)
    launch.run(["cp", "-Rp", cached, launch.folder / "data"])
    # This file runs before the first connection, and gives root what the official image does.
    accounts = launch.write(
        "accounts.sql",
        f"alter user root@localhost identified by '{launch.secret}';\n"
        f"create user if not exists root@'%' identified by '{launch.secret}';\n"
        "grant all on *.* to root@'%' with grant option;\n",
    )
    hosts = ",".join(launch.hosts)
    location = [f"--datadir={launch.folder / 'data'}", f"--bind-address={hosts}", f"--port={launch.port}"]
    # With no socket file every request comes by TCP, where a tap sees it.
    own = ["--socket=", f"--tmpdir={launch.folder}", f"--init-file={accounts}"]
    return Command([*server, *location, *own, *config.options])


def _time_zones(launch: Launch) -> str:
    """The statements that teach the server this machine's named zones, as the official image has them."""
    with suppress(Exception):  # Without them only offsets work, as on a server that was set up by hand.
        output = launch.run(
            ["sh", "-c", '"$0" "$1" 2>/dev/null', launch.program("mysql_tzinfo_to_sql"), _ZONES]
        )
        return f"use mysql;\n{output}"
    return "do 0;\n"
