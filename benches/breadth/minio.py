"""The S3 store of scripts/services, without its other servers."""

import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from brokerage import DUMMIES
from measure import ROOT
from serving.server import attempts
from streaming.programs import CACHE, output

TOOLS = CACHE / "services"
# This DuckDB has httpfs, which Python's would have to download. conda-forge builds that without a signature.
DUCKDB = (TOOLS / "bin/duckdb", "-unsigned", "-bail")
KEY, SECRET, REGION = (DUMMIES[f"AWS_{name}"] for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION"))
CURL = [str(TOOLS / "bin/curl"), "--silent", "--fail", "--noproxy", "*", "--aws-sigv4", f"aws:amz:{REGION}:s3"]
CURL += ["--user", f"{KEY}:{SECRET}", "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]


def use_dummy_keys() -> None:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(DUMMIES)


@contextmanager
def private_minio(parent: Path) -> Iterator[str]:
    """The address of a server with the bucket `foldline`. Meanwhile AWS_* lead there."""
    if not (TOOLS / "installed").exists():
        output([ROOT / "scripts/services", "true"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    url = f"http://{address}"
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    with tempfile.TemporaryDirectory(prefix="minio-", dir=parent) as folder:
        command = [str(TOOLS / "bin/minio"), "server", "--quiet", "--address", address]
        command += ["--certs-dir", f"{folder}/certs", f"{folder}/data"]
        with subprocess.Popen(command, env={**os.environ, **settings}, stdout=subprocess.DEVNULL) as server:
            try:
                os.environ.update(AWS_ENDPOINT_URL=url, AWS_METADATA_ENDPOINT=url, AWS_ALLOW_HTTP="true")
                for _ in attempts("MinIO to start"):
                    if server.poll() is not None:
                        raise SystemExit(f"MinIO exited with {server.returncode}")
                    if subprocess.run([*CURL, "--request", "PUT", f"{url}/foldline"], check=False).returncode == 0:
                        break
                yield address
            finally:
                server.kill()
                use_dummy_keys()


def upload(folder: Path, address: str, prefix: str) -> None:
    for file in folder.iterdir():
        output([*CURL, "--upload-file", file, f"http://{address}/foldline/{prefix}/{file.name}"])


def login(address: str) -> str:
    """The statements that let DUCKDB use the server."""
    return f"""SET autoinstall_known_extensions = false; LOAD httpfs;
        CREATE SECRET (TYPE s3, KEY_ID '{KEY}', SECRET '{SECRET}', REGION '{REGION}',
            ENDPOINT '{address}', URL_STYLE 'path', USE_SSL false)"""
