"""s3:// inputs and outputs, against moto's server on loopback."""

import socket
import threading
from contextlib import suppress
from io import BytesIO
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pyarrow.parquet as pq
import pytest

import biggae
from tests.helpers import cli, communities, files_in, id_pairs, prepared, refusal

boto3, server = pytest.importorskip("boto3"), pytest.importorskip("moto.server")
SECRET = "hunter2secret"


@pytest.fixture(scope="module")
def port():
    running = server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    running.start()
    with pytest.MonkeyPatch.context() as patch:
        # With all of these set, no client looks for a cloud's metadata service.
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{running.get_host_and_port()[1]}")
        settings = {
            "ACCESS_KEY_ID": "key",
            "SECRET_ACCESS_KEY": SECRET,
            "DEFAULT_REGION": "us-east-1",
        }
        for name, value in (settings | {"EC2_METADATA_DISABLED": "true"}).items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("no_proxy", "127.0.0.1")
        yield running.get_host_and_port()[1]
    running.stop()


@pytest.fixture(scope="module")
def bucket(port):
    bucket, buffer = boto3.resource("s3").create_bucket(Bucket="data"), BytesIO()
    pq.write_table(communities()[0], buffer)
    bucket.put_object(Key="edges.parquet", Body=buffer.getvalue())
    return bucket


def keys(bucket, prefix):
    return [found.key for found in bucket.objects.filter(Prefix=prefix)]


def test_a_job_reads_and_writes_there_and_keeps_the_secret(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = "id,size\n" + "".join(f"{n},{n % 7}\n" for n in range(200))
    bucket.put_object(Key="nodes.csv", Body=nodes)
    url = f"s3://key:{SECRET}@data"
    command = (
        "fit",
        f"{url}/edges.parquet",
        f"--nodes={url}/nodes.csv",
        "-o",
        f"{url}/out/z.parquet",
    )
    for _ in range(2):
        found = cli(*command, "--dim=8", "--steps=1", "--json")
        assert found.status == 0 and "to s3://data/out/z.parquet" in found.stderr
    assert "reusing it" in found.stderr and SECRET not in found.stderr + found.stdout
    assert not any(SECRET.encode() in content for content in files_in(tmp_path).values())
    assert (
        pq.read_table(BytesIO(bucket.Object("out/z.parquet").get()["Body"].read())).num_rows == 200
    )
    for _ in range(2):
        biggae.embed("z.parquet.run", "s3://data/matrix/z.npy")
    assert keys(bucket, "matrix/z") == ["matrix/z.ids.parquet", "matrix/z.npy"]
    for _ in range(2):
        assert (
            biggae.recommend("z.parquet.run", "s3://data/out/links.csv", ids="s3://data/nodes.csv")[
                "links"
            ]
            == 2000
        )
    assert "did not write it" in refusal("recommend", "z.parquet.run", "-o", f"{url}/nodes.csv")
    assert "is an input" in refusal(*command[:3], "-o", "s3://data/edges.parquet")
    assert SECRET not in refusal("train", f"{url}/graph", "-o", "run")


def test_a_listing_of_over_a_thousand_parts(bucket, tmp_path):
    from moto.s3.models import s3_backends

    store = s3_backends["123456789012"]["aws"]
    for n in range(1005):
        store.put_object("data", f"parts/day={n % 3}/{n}.csv", f"src,dst\n{n},{n + 1}\n".encode())
    store.put_object("data", "parts/_SUCCESS", b"")
    assert id_pairs(prepared(tmp_path / "g", "s3://data/parts/")) == {
        frozenset((n, n + 1)) for n in range(1005)
    }
    assert len(id_pairs(prepared(tmp_path / "h", "s3://data/parts/day=1/10*.csv"))) == 7


@pytest.mark.parametrize("key", ["my files/é 1.csv", "100% #1/a+b.csv"])
def test_keys_are_taken_as_they_are_written(bucket, runs, tmp_path, key):
    bucket.put_object(Key=key, Body="src,dst\n1,2\n")
    for number, url in enumerate([key, quote(key), key.replace(".csv", "*")]):
        assert len(id_pairs(prepared(tmp_path / str(number), f"s3://data/{url}"))) == 1
    biggae.score(runs["bare"], f"s3://data/{key}", f"s3://data/{key}.parquet")
    assert keys(bucket, key) == [key, f"{key}.parquet"]


def test_a_glob_finds_what_it_would_on_a_disk(bucket, tmp_path):
    for n, name in enumerate(["0.csv", "a/1.csv", "a/b/2.csv", "c/3.csv"]):
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).write_text(content := f"src,dst\n{n},9\n")
        bucket.put_object(Key=f"tree/{name}", Body=content)
    for pattern in ("*.csv", "*/*.csv", "**/*.csv", "a/**", "*/b/*"):
        there, here = (
            id_pairs(prepared(tmp_path / "g", f"{root}/tree/{pattern}", overwrite=True))
            for root in ("s3://data", tmp_path)
        )
        assert there == here, pattern


@pytest.mark.parametrize("url", ["s3://data/missing.csv", "s3://no-bucket/edges.csv"])
def test_a_missing_key_is_named(bucket, tmp_path, url):
    assert url in refusal("prepare", url, "-o", tmp_path / "g")


def test_wrong_credentials(bucket, port, runs, tmp_path):
    def check_after(requests):
        url, headers = (
            f"http://127.0.0.1:{port}/moto-api/reset-auth",
            {"Content-Type": "text/plain"},
        )
        build_opener(ProxyHandler({})).open(Request(url, requests, headers))

    check_after(b"0")
    try:
        messages = [
            refusal("prepare", "s3://data/edges.parquet", "-o", tmp_path / "g"),
            refusal("embed", runs["bare"], "-o", f"s3://key:{SECRET}@data/z.parquet"),
        ]
    finally:
        check_after(b"inf")
    assert all("credentials" in message and SECRET not in message for message in messages)


def test_a_connection_cut_during_a_write_leaves_no_object(bucket, port, tmp_path):
    biggae.fit(
        np.random.default_rng(1).integers(30_000, size=(2, 60_000)),
        tmp_path / "z",
        dim=200,
        preset="paper",
        steps=0,
        val=0,
        test=0,
    )
    listener, sent = socket.create_server(("127.0.0.1", 0)), [0]

    def relay(source, target, counted):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and not (
                counted and len(data) > 4096 and sent[0] > 15 << 20
            ):
                sent[0] += len(data) * counted
                target.sendall(data)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept():  # small requests still pass, so a client could complete what it has sent
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for own in ((*ends, True), (*ends[::-1], False)):
                    threading.Thread(target=relay, args=own, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    with listener:
        options = f"scheme=http&endpoint_override=127.0.0.1:{listener.getsockname()[1]}"
        found = cli("embed", tmp_path / "z.run", "-o", f"s3://data/cut/z.parquet?{options}")
    assert found.status == 1 and "cannot write s3://data/cut/z.parquet" in found.stderr
    assert sent[0] > 15 << 20 and not keys(bucket, "cut/")
