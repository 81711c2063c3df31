"""Object stores and web servers: a real S3 server and a real web server, both on loopback."""

import logging
import threading
import time
from collections import Counter

import boto3
import flask
import numpy as np
import pytest
from moto.server import ThreadedMotoServer
from scipy import sparse
from werkzeug.serving import make_server

from scribe_dist import InputError
from scribe_dist.atlas.storage import places
from scribe_dist.cli import main
from tests.helpers import (
    assert_same_fit,
    fit,
    named,
    survey,
    write_cellranger_h5,
    write_h5ad,
    write_mtx,
    write_store,
    write_zip,
)

COUNTS = sparse.csr_matrix(np.random.default_rng(0).negative_binomial(0.6, 0.3, (90, 40)))
KEY, SECRET = "made-up-key-id", "made-up-secret"
NAMES = ["v2.zarr", "v3.zarr", "csc.zarr", "a b.h5ad", "a.zip", "a.h5", "mtx"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, adata = tmp_path_factory.mktemp("served"), named(COUNTS)
    write_store(folder / "v2.zarr", adata, 2, chunks=(200,))
    write_store(
        folder / "v3.zarr",
        named(COUNTS.log1p(), layers={"counts": COUNTS}),
        chunks=(100,),
        shards=(400,),
    )
    named(COUNTS.log1p(), layers={"odd name": COUNTS.tocsc()}).write_zarr(folder / "csc.zarr")
    write_h5ad(folder / "a b.h5ad", adata, compression="gzip")
    write_zip(folder / "a.zip", adata, chunks=(100,), shards=(400,))
    write_cellranger_h5(folder / "a.h5", adata)
    write_mtx(folder / "mtx", adata)
    return folder


@pytest.fixture(scope="module")
def endpoint(folder):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    client = boto3.client("s3", endpoint_url=url, **keys)
    client.create_bucket(Bucket="atlas")
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        key = f"data/{file.relative_to(folder).as_posix()}"
        client.put_object(Bucket="atlas", Key=key, Body=file.read_bytes(), ACL="public-read")
    yield url
    server.stop()


@pytest.fixture
def s3(endpoint):
    return {
        "key": f"{KEY}\n",
        "secret": SECRET,
        "token": None,
        "client_kwargs": {"endpoint_url": endpoint},
    }


@pytest.fixture
def web(folder):
    """It wants a token or a login, and fails the first request for each thing."""
    app, requests, in_flight = flask.Flask(__name__), Counter(), []

    @app.get("/<path:name>")
    def serve(name):
        login = flask.request.authorization
        if SECRET not in (
            flask.request.args.get("token"),
            login and (login.token or login.password),
        ):
            return f"<Error>{flask.request.url}</Error>", 401
        requests[name] += 1
        if requests[name] == 1 and name.endswith(("/1", ".h5ad", ".zip")):
            return "busy", 503
        in_flight.append(name)
        requests["at once"] = max(requests["at once"], len(in_flight))
        time.sleep(0.02 * ("/data/" in name))
        in_flight.pop()
        return flask.send_from_directory(folder, name)

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield f"127.0.0.1:{server.port}", requests
    server.shutdown()


def assert_counts(result):
    np.testing.assert_array_equal(result.genes.total_counts, COUNTS.toarray().sum(axis=0))
    np.testing.assert_array_equal(result.cells.library_size, COUNTS.toarray().sum(axis=1))


@pytest.mark.parametrize("name", NAMES)
def test_every_format_on_s3(s3, name):
    assert_counts(survey(f"s3://atlas/data/{name}", storage_options=s3))


@pytest.mark.parametrize("name", NAMES)
def test_every_format_on_a_web_server_that_stumbles(web, name):
    assert_counts(survey(f"http://{web[0]}/{name.replace(' ', '%20')}?token={SECRET}"))


def test_google_storage_through_its_xml_api(endpoint):
    options = {"anon": True, "base_url": endpoint}
    assert_counts(survey("gs://atlas/data/v3.zarr", storage_options=options))


def test_a_glob_on_s3_gives_the_local_fit(s3, folder):
    remote = fit("s3://atlas/data/v?.zarr", storage_options=s3)
    assert remote.attrs["source"] == ["s3://atlas/data/v2.zarr", "s3://atlas/data/v3.zarr"]
    assert survey("s3://atlas/data/*/matrix.mtx.gz", storage_options=s3).cells.sizes["cell"] == 90
    assert_same_fit(remote, fit(folder / "v?.zarr"), rtol=0)


def test_chunks_are_fetched_side_by_side(web):
    survey(
        f"http://{web[0]}/v2.zarr",
        storage_options={"headers": {"Authorization": f"Bearer {SECRET}"}},
    )
    assert web[1]["at once"] > 2


def test_credentials_reach_no_result_and_no_log(tmp_path, endpoint, web, capfd, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.ERROR, "werkzeug")  # the servers' own log
    keys = f"access_key_id={KEY}", f"secret_access_key={SECRET}", f"endpoint={endpoint}"
    for number, (status, arguments) in enumerate(
        [
            (0, ["s3://atlas/data/v3.zarr", "--storage-options", *keys]),
            (0, [f"http://{web[0]}/a.h5?token={SECRET}"]),
            (0, [f"http://me:{SECRET}@{web[0]}/a.zip"]),
            (2, ["s3://atlas/data/absent.zarr", "--storage-options", *keys]),
            (2, [f"s3://{KEY}:{SECRET}@atlas/data/v3.zarr"]),
            (2, [f"s3://atlas/data/a.h5?X-Amz-Signature={SECRET}", "--storage-options", *keys]),
            (2, [f"http:/me:{SECRET}@{web[0]}/a.h5?token={SECRET}"]),
            (2, [f"http://{web[0]}/a.h5", "--seed", "1", f"token={SECRET}"]),
            (2, [f"http://{web[0]}/a.h5?wrong={SECRET}"]),
            (2, [f"http://{web[0]}/absent.h5ad?token={SECRET}"]),
        ]
    ):
        assert main(["survey", *arguments, "--out", str(tmp_path / f"{number}.zarr")]) == status
    seen = [*capfd.readouterr(), caplog.text, *(p.read_text() for p in tmp_path.rglob("zarr.json"))]
    assert f"http://{web[0]}/a.h5" in seen[0]
    assert not [text for text in seen if SECRET in text or KEY in text]


def test_what_cannot_be_reached_gets_a_message(s3, web, monkeypatch):
    monkeypatch.setitem(places.RETRIES, "max_retries", 1)
    for source, options, message in [
        ("s3://atlas/data/absent.h5ad", s3, "does not exist"),
        ("s3://atlas/data", s3, "not an AnnData"),
        ("s3://atlas/data/*.loom", s3, "matches nothing"),
        ("s3://atlas/data/v2.zarr", s3 | {"regoin": "x"}, "regoin"),
        (f"http://{web[0]}/v2.zarr", None, "Cannot read.*storage_options"),
        ("s3://atlas/data/a.h5", s3 | {"client_options": {"timeout": 5}}, "wrong type"),
        ("ftp://127.0.0.1/a.h5ad", None, "Cannot read this ftp"),
    ]:
        with pytest.raises(InputError, match=message):
            survey(source, storage_options=options)
