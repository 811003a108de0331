"""Credentials and options behave as in s3fs, and the lean client is used only where it does the same."""

import datetime
import json
import re
import socket
import ssl
import sys
import uuid

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import tilestream as ts
from tests.support.pictures import noise
from tests.support.s3_server import BUCKET, DOMAIN
from tilestream._storage import open_store
from tilestream._storage.s3.connection import Unsuitable
from tilestream._storage.s3.route import Route
from tilestream.errors import AccessError, StorageError

LEAN = "User-Agent: tilestream"
SIGNED = {"Authorization": b"AWS4-HMAC-SHA256 Credential=key/20250101/eu-west-3/s3/aws4_request, SignedHeaders=..."}


def lean_reads(s3, store, count=5):
    """How many of some reads the lean client makes; each must be one request."""
    store.read_versioned("p/a")
    s3.proxy.traffic(clear=True)
    s3.proxy.fail("pass", match=LEAN)
    for start in range(count):
        store.read_ranges([("p/a", start, 10)])
    log = s3.proxy.traffic().log
    assert len(log) == count
    return sum(request.fault == "pass" for request in log)


@pytest.fixture
def no_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_opening_makes_no_request(s3):
    open_store(s3.url, s3.options)
    assert s3.proxy.traffic().log == []


def test_reads_take_the_lean_client(s3, filled):
    assert lean_reads(s3, filled) == 5


def test_an_epoch_takes_the_lean_client(s3, monkeypatch):
    """It relies on private names of s3fs and botocore, and without them would only be slower."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.proxy.endpoint)
    ts.ingest([noise(300, 300, 3)] * 4, s3.url, progress=False)
    loader = ts.open(s3.url).pytorch(4, crop=8, crops_per_image=4)
    s3.proxy.reset()
    s3.proxy.fail("pass", match=LEAN)
    assert len(list(loader)) == 4 and {request.fault for request in s3.proxy.traffic().log} == {"pass"}


def test_virtual_host_addresses(s3, filled, data, monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **named: resolve("127.0.0.1", *rest, **named))
    options = {
        "endpoint_url": f"http://{DOMAIN}:{s3.proxy.port}",
        "config_kwargs": {"s3": {"addressing_style": "virtual"}},
    }
    store = open_store(s3.url, s3.options | options)
    s3.proxy.fail(403, match=rf"(?is)^(?!.*host: {BUCKET}\.{DOMAIN}:)")
    assert lean_reads(s3, store) == 5
    store.swap("p/b é", data, None)
    assert store.read_ranges([("p/b é", 7, 50)]) == [data[7:57]] and store.children("p") == ["a", "b é"]


@pytest.mark.parametrize("token", [None, "to/ken+="])
@pytest.mark.parametrize("root", ["https://bucket.s3.eu-west-3.amazonaws.com/", "http://localhost:9000/bucket/"])
def test_signatures_equal_botocores(root, token):
    credentials = Credentials("key", "secret", token)
    route = Route(f"{root}model%20key", SIGNED, "model key", lambda: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    first_line, *lines = route.requests([("a b/é+~=", None)], credentials)[0].decode().strip().split("\r\n")
    headers = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    url = f"{root}a%20b/%C3%A9%2B~%3D"
    assert url.endswith(headers["Host"] + first_line.split()[1])
    request = AWSRequest("GET", url, {name: value for name, value in headers.items() if name.startswith("x-amz")})
    request.context["timestamp"] = headers["x-amz-date"]
    signer = S3SigV4Auth(credentials, "s3", "eu-west-3")
    expected = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    assert headers["Authorization"].endswith(f"Signature={expected}")


def test_a_signature_is_used_again_only_for_its_key_its_credentials_and_its_second(monkeypatch):
    route, keys = Route("http://localhost/bucket/key", SIGNED, "key", None), Credentials("key", "secret")

    def signature(key="a", span=(0, 1), keys=keys, now=1e9):
        monkeypatch.setattr("tilestream._storage.s3.route.time.time", lambda: now)
        return re.search(rb"Signature=(\w+)", route.requests([(key, span)], keys.get_frozen_credentials())[0])[1]

    assert signature() == signature(span=(5, 5)) == signature(span=None, now=1e9 + 0.9)
    for change in ({"key": "b"}, {"keys": Credentials("key", "renewed")}, {"now": 1e9 + 1}):
        assert signature() != signature(**change)


@pytest.mark.parametrize(
    "headers",
    [
        {**SIGNED, "x-amz-server-side-encryption-customer-key": "..."},
        {"Authorization": "AWS key:version-two"},
        {"Authorization": "AWS4-HMAC-SHA256 Credential=key/20250101/us-east-1/s3express/aws4_request"},
    ],
)
def test_a_request_that_is_more_than_a_plain_read_is_no_model(headers):
    with pytest.raises(Unsuitable):
        Route("http://localhost/bucket/key", headers, "key", None)


def test_requester_pays_goes_through_s3fs(s3, filled):
    s3.proxy.fail("pass", match=LEAN)
    s3.proxy.fail(403, match="(?is)^(?!.*x-amz-request-payer)")
    assert lean_reads(s3, open_store(s3.url, {**s3.options, "requester_pays": True})) == 0


def test_a_configured_proxy_is_not_bypassed(s3, s3_server, filled):
    options = {**s3_server.options, "config_kwargs": {"proxies": {"http": s3.proxy.endpoint}}}
    assert lean_reads(s3, open_store(s3.url, options)) == 0


def test_if_only_s3fs_works_reads_stay_on_it(s3, filled, data):
    s3.proxy.fail(403, match=LEAN)
    for start in range(10):
        assert filled.read_ranges([("p/a", start, 10)]) == [data[start : start + 10]]
    assert [request.fault for request in s3.proxy.traffic().log].count(403) == 3


def test_single_refusals_do_not_end_the_lean_client(s3, filled):
    s3.proxy.fail(403, match=LEAN, every=2, times=5)
    for _ in range(10):
        filled.read_objects(["p/a"])
    assert lean_reads(s3, filled) == 5


def test_a_bucket_in_another_region(s3, filled):
    s3.proxy.fail(400, match="/us-east-1/s3/", code="AuthorizationHeaderMalformed", region="eu-west-3")
    store = open_store(s3.url, {**s3.options, "client_kwargs": {"region_name": "us-east-1"}})
    assert lean_reads(s3, store) == 5


def test_anonymous(s3, s3_server, no_keys):
    bucket = uuid.uuid4().hex
    statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{bucket}/*"}
    s3_server.request("PUT", f"/{bucket}")
    s3_server.request(
        "PUT", f"/{bucket}?policy=", json.dumps({"Version": "2012-10-17", "Statement": [statement]}).encode()
    )
    open_store(f"s3://{bucket}", s3.options).write("p/a", bytes(100))
    s3.proxy.fail(403, match="(?i)authorization")
    assert lean_reads(s3, open_store(f"s3://{bucket}", {"anon": True, "endpoint_url": s3.proxy.endpoint})) == 5


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({}, AccessError, "no AWS credentials were found.*anon"),
        ({"profile": "nobody"}, AccessError, "could not be loaded.*nobody"),
        ({"regoin": "x"}, StorageError, "storage_options.*regoin"),
    ],
)
def test_bad_settings(s3, no_keys, options, error, words):
    with pytest.raises(error, match=words):
        open_store(s3.url, {"endpoint_url": s3.proxy.endpoint, **options}).read_versioned("a")


@pytest.mark.parametrize("url", ["s3://", "s3://key:hunter/2222@bucket/path"])
def test_bad_urls(url):
    with pytest.raises(ValueError, match=r"no bucket|cannot hold credentials") as caught:
        open_store(url)
    assert "hunter" not in str(caught.value)


def test_a_new_store_sees_a_changed_environment(s3, filled, data, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.proxy.endpoint)
    assert open_store(s3.url).read_objects(["p/a"]) == [data]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "someone-else")
    s3.proxy.fail(403, match="someone-else")
    with pytest.raises(AccessError):
        open_store(s3.url).read_objects(["p/a"])


@pytest.fixture
def temporary_keys(s3_server):
    def issue():
        query = "Action=AssumeRole&Version=2011-06-15&RoleArn=arn:aws:iam::123456789012:role/r&RoleSessionName=test"
        _, body = s3_server.request("POST", "/", query.encode(), service="sts")
        fields = ("AccessKeyId", "SecretAccessKey", "SessionToken")
        return {field: re.search(f"<{field}>(.*?)<", body.decode())[1] for field in fields}

    return issue


def test_a_credential_process_renews_during_an_epoch(s3, filled, temporary_keys, no_keys, tmp_path, monkeypatch):
    def issue(minutes):
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=minutes)
        keys = {"Version": 1, "Expiration": expiry.isoformat(), **temporary_keys()}
        (tmp_path / "keys").write_text(json.dumps(keys))
        return keys

    command = f"{sys.executable} -S -c \"print(open('{tmp_path}/keys').read())\""
    (tmp_path / "config").write_text(f"[profile work]\ncredential_process = {command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    old = issue(minutes=5)  # which botocore takes for about to expire
    store = open_store(s3.url, {"endpoint_url": s3.proxy.endpoint, "profile": "work"})
    assert lean_reads(s3, store, count=1) == 1
    issue(minutes=60)
    s3.proxy.reset()
    s3.proxy.fail(400, code="ExpiredToken", match=old["AccessKeyId"])
    store.read_objects(["p/a"])
    assert [request.fault for request in s3.proxy.traffic().log] == [None]


def test_a_credentials_file_rewritten_during_an_epoch(s3, filled, data, temporary_keys, no_keys, tmp_path, monkeypatch):
    def log_in():
        keys = temporary_keys()
        template = "[default]\naws_access_key_id={AccessKeyId}\naws_secret_access_key={SecretAccessKey}\n"
        (tmp_path / "credentials").write_text(f"{template}aws_session_token={{SessionToken}}".format(**keys))
        return keys

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    old = log_in()
    store = open_store(s3.url, {"endpoint_url": s3.proxy.endpoint})
    assert lean_reads(s3, store) == 5
    log_in()
    s3.proxy.reset()
    s3.proxy.fail(400, code="ExpiredToken", match=old["AccessKeyId"])
    assert store.read_objects(["p/a"] * 20) == [data] * 20
