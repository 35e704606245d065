import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import Event
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from prometheus_client.parser import text_string_to_metric_families

from tests.serving.http_server import TIMEOUT, run_server, wait_until
from tests.serving.test_item_search import ITEMS, export_untrained_towers
from tests.serving.test_score_many import NOW, build_shop_requests
from torchrec_ext import Scorer

REQUEST = {"user": "u1", "candidates": ["003", "017"], "time": NOW, "context": {"tab": "home"}}
MAX_PENDING = 4


@pytest.fixture(scope="module")
def client(shop):
    limits = {"max_body_mb": 1, "max_candidates": 500, "max_pending_requests": MAX_PENDING}
    with run_server(shop.export, allowed_hosts=("ranker.test",), **limits) as client:
        yield client


def read_metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if (s.name, s.labels) == (f"torchrec_ext_{name}", labels))


@contextmanager
def queue_requests(client, requests):
    """Holds ``requests`` in the queue during the block, and yields their responses' futures."""
    scorer, is_blocked, release = client.server.watcher.current.scorer, Event(), Event()
    score_many = scorer.score_many

    def score_after_release(batch, **options):
        is_blocked.set()
        assert release.wait(TIMEOUT)
        if any(request["user"] == "crash" for request in batch):
            raise RuntimeError("private text")
        return score_many(batch, **options)

    with (
        mock.patch.object(scorer, "score_many", score_after_release),
        ThreadPoolExecutor(8) as pool,
    ):
        try:
            pool.submit(client.post, "/score", json=REQUEST)
            assert is_blocked.wait(TIMEOUT)
            futures = [pool.submit(client.post, "/score", json=request) for request in requests]
            wait_until(
                lambda: read_metric(client, "pending_requests", endpoint="/score") == len(requests)
            )
            yield futures
        finally:
            release.set()


def test_scores_equal_scorer(client, shop):
    export_id = client.get("/health").json()["export"]
    for request in build_shop_requests(shop):
        expected = shop.scorer.score(**{"user": None} | request)
        assert client.post("/score", json=request).json() == {
            "scores": {task: scores.tolist() for task, scores in expected.items()},
            "combined": expected.combined.tolist(),
            "export": export_id,
        }


def test_byte_order_mark_and_nan_are_accepted(client):
    body = json.dumps(REQUEST | {"candidates": {"item": ["003", "017"], "price": float("nan")}})
    response = client.post("/score", content=body.encode("utf-8-sig"))
    assert response.json() == client.post("/score", json=REQUEST).json()


def test_64_bit_ids_stay_exact_in_scoring_and_retrieval(tmp_path):
    export = export_untrained_towers(tmp_path)
    expected = Scorer.load(export).score(3, None, ITEMS).combined
    assert len(set(expected)) == len(ITEMS)
    ranking = [ITEMS[index] for index in expected.argsort()[::-1]]
    with run_server(export, max_candidates=20) as client:
        response = client.post("/score", json={"user": 3, "candidates": list(map(int, ITEMS))})
        assert response.json()["combined"] == expected.tolist()
        request = {"user": 3, "k": 4, "exclude": [int(ranking[0])]}
        response = client.post("/retrieve", json=request).json()
        assert response["items"] == ranking[1:5]
        assert_allclose(response["combined"], sorted(expected)[-2:-6:-1], atol=1e-6)
        for k in 0, 21, "3":
            assert client.post("/retrieve", json={"k": k}).json()["detail"].startswith("k: ")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"candidate": []}, "unknown field 'candidate'"),
        ({"candidates": "003"}, "candidates: expected a list"),
        ({"candidates": [{"item": 1, "price": "low"}]}, "candidates: column 'price': the value"),
        ({"candidates": [1e18]}, "candidates: column 'item': the value 1e+18 is an ID that has"),
        ({"candidates": list(range(501))}, "candidates: 501 rows exceed the limit of 500"),
        ({"candidates": {"item": [1] * 501}}, "candidates: 501 rows exceed the limit of 500"),
        ({"candidates": [{"item": 1, "tags": [{}]}]}, "candidates: column 'tags': a value is a"),
        ({"history": ["003"]}, "history: the model reads the missing column(s) 'time'"),
        ({"history": [{f"c{n}": 1} for n in range(1001)]}, "history: 1,001 columns exceed"),
        ({"history": [1] * 9000 + [{f"c{n}": 1 for n in range(200)}]}, "history: 9,001 rows take"),
        ({"candidates": [1] * 500, "context": {"tab": "x" * 20_000}}, "candidates: 500 rows take"),
        ({"candidates": {"item": [1] * 500, "tab": "x" * 20_000}}, "candidates: 500 rows take"),
        ({"context": [1]}, "context: expected a dict"),
        ({"time": "soon"}, "time: column 'time'"),
        ({"user": [1, 2]}, "user: column 'user'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_field_is_named(client, fields, message):
    response = client.post("/score", json=REQUEST | fields)
    assert response.status_code == 422
    assert response.json()["detail"].startswith(message)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/score", b"", 400, "not valid UTF-8 JSON"),
        ("/score", b'{"candidates": [1,', 400, "line 1 column 18"),
        ("/score", b'{"candidates": ["\xff"]}', 400, "not valid UTF-8 JSON"),
        ("/score", b'{"candidates": ["\\ud800"]}', 400, "not valid UTF-8 JSON"),
        ("/score", b"[" * 500, 400, "recursion limit"),
        ("/score", b"[1]", 422, "must be a JSON object"),
        ("/score", b"{}", 422, "candidates: Field required"),
        ("/retrieve", b"{}", 422, "model.towers"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_invalid_body_is_rejected(client, path, body, status, message):
    response = client.post(path, content=body)
    assert (response.status_code, message in response.json()["detail"]) == (status, True)


COLUMNS = st.sampled_from(["item", "user", "time", "tab", "tags", "price", "views", "click", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(COLUMNS, values, max_size=2),
    max_leaves=4,
)


@settings(max_examples=30)
@given(st.sampled_from(["user", "history", "candidates", "context"]), COLUMNS, VALUES)
def test_arbitrary_value_causes_no_server_error(client, shop, field, column, value):
    valid = {"user": {"user": "u1"}, "history": shop.history("u1")[0], "context": {"tab": 1}}
    valid["candidates"] = {"item": "003"}
    body = json.dumps(REQUEST | {field: valid[field] | {column: value}})
    assert client.post("/score", content=body).status_code in (200, 422)


def test_body_size_is_limited(client):
    body = json.dumps(REQUEST).encode().ljust(2**20)
    for chunks in [body], [body, b" "]:
        expected = 200 if len(chunks) == 1 else 413
        assert client.post("/score", content=b"".join(chunks)).status_code == expected
        assert client.post("/score", content=iter(chunks)).status_code == expected


@pytest.mark.parametrize(
    ("header", "body"),
    [
        (("Content-Length", 2**40), b""),
        (("Transfer-Encoding", "chunked"), b"FFFFFFFF\r\n".ljust(2**20 + 100)),
    ],
    ids=["declared", "chunked"],
)
def test_large_body_is_rejected_before_it_ends(client, header, body):
    url = client.base_url
    with closing(http.client.HTTPConnection(url.host, url.port, timeout=TIMEOUT)) as connection:
        connection.putrequest("POST", "/score")
        connection.putheader(*header)
        connection.endheaders(body)
        response = connection.getresponse()
        assert response.status == 413
        assert b"1 MiB (--max-body-mb)" in response.read()


def test_concurrent_requests_share_a_batch_and_a_full_queue_rejects_more(client, shop):
    requests = [*build_shop_requests(shop)[:2], REQUEST | {"time": "soon"}, {"unknown": 1}]
    batch_count = read_metric(client, "batch_requests_count")
    with queue_requests(client, requests) as futures:
        overflow = client.post("/score", json=REQUEST)
        assert (overflow.status_code, overflow.headers["Retry-After"]) == (503, "1")
        assert client.get("/health").status_code == 200
    assert read_metric(client, "batch_requests_count") == batch_count + 2
    assert [future.result().status_code for future in futures] == [200, 200, 422, 422]
    for request, future in zip(requests[:2], futures, strict=False):
        expected = shop.scorer.score(**request).combined
        assert_allclose(future.result().json()["combined"], expected, atol=1e-6)


def test_unexpected_error_fails_only_its_own_request(client):
    with queue_requests(client, [REQUEST, REQUEST | {"user": "crash"}, REQUEST]) as futures:
        pass
    assert [future.result().status_code for future in futures] == [200, 500, 200]
    assert "private text" not in futures[1].result().text


def test_metrics_count_requests_and_candidates(client):
    def read_counts():
        return [
            read_metric(client, "requests_total", endpoint="/score", status="200"),
            read_metric(client, "requests_total", endpoint="/score", status="422"),
            read_metric(client, "request_duration_seconds_count", endpoint="/score"),
            read_metric(client, "candidates_total"),
        ]

    before = read_counts()
    for request in REQUEST, REQUEST, {}:
        client.post("/score", json=request)
    assert [new - old for new, old in zip(read_counts(), before, strict=True)] == [2, 1, 3, 4]
    assert read_metric(client, "export_info", id=client.get("/health").json()["export"]) == 1


def test_health_and_openapi_describe_the_service(client, shop):
    health = client.get("/health").json()
    assert (health["status"], health["tasks"]) == ("ok", ["click", "buy"])
    assert health["history_columns"] == list(shop.scorer.history_columns)
    paths = client.get("/openapi.json").json()["paths"]
    assert list(paths) == ["/score", "/retrieve", "/health", "/metrics"]
    schema = paths["/score"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert set(schema["properties"]) == {*REQUEST, "history"}
    assert "/openapi.json" in client.get("/docs").text


def test_server_binds_loopback_and_checks_the_host_header(client):
    assert client.base_url.host == "127.0.0.1"
    for host, status in ("localhost:8000", 200), ("ranker.test", 200), ("other.test", 400):
        assert client.get("/health", headers={"Host": host}).status_code == status
