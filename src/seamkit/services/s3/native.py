"""Runs one Garage node, and gives it a layout and a key. Uses only what 2.2 and later all have."""

import hashlib
import json
from collections.abc import Callable, Sequence

from seamkit.core.errors import ServiceUnavailable, describe
from seamkit.spi import Command, Launch

_CONFIG = """\
metadata_dir = "meta"
data_dir = "data"
replication_factor = 1
compression_level = "none"
rpc_bind_addr = "127.0.0.1:{rpc_port}"
rpc_public_addr = "127.0.0.1:{rpc_port}"
rpc_secret = "{rpc_secret}"

[s3_api]
s3_region = "{region}"
api_bind_addr = "127.0.0.1:{port}"
"""


def key_pair(secret: str) -> tuple[str, str]:
    """An access key made from `secret`. Garage wants `GK` and 24 hex digits, and a secret of 64."""
    return "GK" + hashlib.sha256(secret.encode()).hexdigest()[:24], secret * 2


def command(launch: Launch, region: str) -> Command:
    """Write the node's configuration, and give its command."""
    text = _CONFIG.format(
        rpc_port=launch.free_port(), rpc_secret=launch.secret * 2, region=region, port=launch.port
    )
    config = launch.write("garage.toml", text)
    env = {"GARAGE_CONFIG_FILE": str(config), "RUST_LOG": "warn", "NO_COLOR": "1"}
    return Command([launch.program("garage"), "server"], env)


def set_up(secret: str, run: Callable[[Sequence[str]], str]) -> None:
    """Give the node a layout and a key. Safe to repeat: until the node answers, the first command fails."""
    output = run(["garage", "json-api", "GetClusterStatus"])
    status, _ = json.JSONDecoder().raw_decode(output, output.index("{"))

    def step(code: str, cause: str, *arguments: str, done_if: str | None = None) -> None:
        try:
            run(["garage", *arguments])
        except Exception as error:
            if done_if is None or done_if not in str(error):
                remedy = "Use Garage 2.2 or a later 2.x; `seamkit logs` shows what it said."
                raise ServiceUnavailable(code, cause, describe(error), remedy) from None

    if status["layoutVersion"] == 0:
        failed = ("INTEGRATION.GARAGE_S3.LAYOUT_APPLY_FAILED", "Garage refused its one-node layout")
        step(*failed, "layout", "assign", "--zone", "seamkit", "--capacity", "1G", status["nodes"][0]["id"])
        step(*failed, "layout", "apply", "--version", "1")
    key_id, secret_key = key_pair(secret)
    failed = ("INTEGRATION.GARAGE_S3.KEY_CREATE_FAILED", "Garage refused the access key")
    step(*failed, "key", "import", "--yes", "-n", "seamkit", key_id, secret_key, done_if="KeyAlreadyExists")
    step(*failed, "key", "allow", "--create-bucket", key_id)
