import base64
import re
from dataclasses import replace
from urllib.parse import urljoin

import httpx
import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from oomwatch.records.batch import Batch
from oomwatch.records.codec import to_json
from oomwatch.records.postmortem import PostMortem
from oomwatch.report.record import report_to_json
from oomwatch.store.store import Store
from tests.support import reports
from tests.support.history import START, kept_start, record
from tests.support.server import StillBackend, serving

TOKEN = "s3:crét"
REPORT = reports.report(time=START + 50, end=START + 50)
ID = REPORT.incident.id
STARTS = [kept_start(number, provenance="simulated") for number in (3, 2, 1)]
BROWSER = {"Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"}
NUMERIC_ID = "1234567890"
PATHS = ["/", "/docs", "/openapi.json", "/metrics", "/api/v1/status", "/api/v1/timeline", "/api/v1/incidents"]
PATHS += [
    "/api/v1/starts",
    f"/api/v1/incidents/{ID}",
    f"/api/v1/incidents/{ID}/report",
    "/api/v1/incidents/hostile/report",
]


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    with Store.open(tmp_path_factory.mktemp("api")) as store:
        record(store, START, START + 100, gpus=2, trace_every=50)
        hostile = reports.poisoned(reports.report(time=START - 9000, end=START - 9000))
        hostile.incident.id, hostile.incident.fingerprint = "hostile", ""
        plain = replace(reports.incident(), evidence=[], fixes=[], events=[])
        tied = [replace(plain, id=f"tied{number}", time=(START, None)[number % 2]) for number in range(44)]
        tied.insert(20, replace(plain, id=NUMERIC_ID, time=START))
        store.write(Batch(reports=[hostile, *map(PostMortem, tied), REPORT]))
        store.write(Batch(starts=STARTS))
        yield StillBackend(store, reports.snapshot(time=START + 100, provenance="simulated"))


@pytest.fixture(scope="module")
def url(backend):
    with serving(backend) as base:
        yield base


@pytest.fixture(scope="module")
def client(url):
    with httpx.Client(base_url=url, timeout=60) as opened:
        yield opened


@pytest.fixture(scope="module")
def guarded(backend):
    with serving(backend, TOKEN) as base, httpx.Client(base_url=base, timeout=60) as opened:
        yield opened


def listed(client, **query):
    return [incident["id"] for incident in client.get("/api/v1/incidents", params=query).json()["incidents"]]


def test_starts_come_newest_first_and_page_like_incidents(client):
    def ids(**query):
        return [start["id"] for start in client.get("/api/v1/starts", params=query).json()["starts"]]

    assert client.get("/api/v1/starts").json() == {"starts": to_json(STARTS)}
    assert (ids(limit=2), ids(before="s2"), ids(before="s1"), ids(before=START + 300)) == (
        ["s3", "s2"],
        ["s1"],
        [],
        ["s2", "s1"],
    )
    statuses = [client.get(f"/api/v1/starts?{query}").status_code for query in ("before=s9", "before=nan", "limit=0")]
    assert statuses == [404, 422, 422]


def test_status_and_metrics_show_the_snapshot(client, backend):
    assert client.get("/api/v1/status").json() == to_json(backend.present)
    assert 'oomwatch_phase{phase="decode"} 1' in client.get("/metrics").text


@pytest.mark.parametrize("encoding", ["gzip", "identity", "gzip;q=0"])
def test_the_timeline_is_the_store_s_and_defaults_to_the_last_hour(client, backend, encoding):
    response = client.get("/api/v1/timeline", headers={"Accept-Encoding": encoding})
    expected = replace(backend.store.timeline(START - 3500, START + 100), provenance="simulated")
    assert response.json() == to_json(expected) and len(expected.samples) == 100
    assert ("content-encoding" in response.headers) == (encoding == "gzip")


def test_a_range_selects(client):
    def times(**query):
        return [sample["time"] - START for sample in client.get("/api/v1/timeline", params=query).json()["samples"]]

    assert times(start=START + 10, end=START + 12) == [10, 11, 12]
    assert times(start=START + 98) == [98, 99]
    assert times(end=START + 1) == [0, 1]
    assert times(start=START + 5000) == []
    assert len(times(start=-1.7e308, end=1.7e308)) == 100


@pytest.mark.parametrize(
    "path, status, message",
    [
        ("timeline?start=nan", 422, "start: Input should be a finite number"),
        ("timeline?end=1e999", 422, "end: Input should be a finite number"),
        ("timeline?start=yesterday", 422, "start: Input should be a valid number"),
        ("timeline?start=9&end=1", 422, "start (9.0) is after end (1.0)"),
        ("incidents?limit=0", 422, "limit: Input should be greater than or equal to 1"),
        ("incidents?limit=" + "9" * 30, 422, "limit: Input should be less than or equal to 1000"),
        ("incidents?before=-inf", 422, "before: Input should be a finite number"),
        ("incidents?before=gone", 404, "before: 'gone' is neither an incident's id nor a time"),
        ("incidents/gone", 404, "no incident has the id 'gone'"),
        ("incidents/%00%ff/report", 404, "no incident has the id"),
        (f"incidents/{ID}/report?format=pdf", 422, "format: Input should be 'html', 'markdown', 'text' or 'json'"),
        ("incidents/", 404, "Not Found"),
    ],
)
def test_bad_input_gets_one_clear_line(client, path, status, message):
    response = client.get(f"/api/v1/{path}")
    assert response.status_code == status
    assert response.json()["detail"].startswith(message)


@pytest.mark.parametrize("limit", [1, 25])
def test_paging_loses_no_incident_with_an_equal_or_missing_time(client, limit):
    paged = listed(client, limit=limit)
    assert len(paged) == limit
    while page := listed(client, limit=limit, before=paged[-1]):
        paged += page
    assert paged == listed(client, limit=1000)
    assert len(set(paged)) == 47 and NUMERIC_ID in paged


def test_before_takes_a_time_too(client):
    assert listed(client, before=START) == ["hostile"]


def test_an_incident_and_its_report_in_each_format(client):
    assert client.get(f"/api/v1/incidents/{ID}").json() == to_json(REPORT.incident)
    assert client.get(f"/api/v1/incidents/{ID}/report?format=json").json() == report_to_json(REPORT)
    for query, media in [("", "text/html"), ("?format=markdown", "text/markdown"), ("?format=text", "text/plain")]:
        response = client.get(f"/api/v1/incidents/{ID}/report{query}")
        assert response.headers["content-type"] == f"{media}; charset=utf-8"
        assert response.headers["x-content-type-options"] == "nosniff"
        assert REPORT.incident.title in response.text


def test_head_works_and_nothing_can_be_changed(client):
    for path in ("/healthz", "/metrics", "/api/v1/timeline"):
        assert (client.head(path).status_code, client.head(path).content) == (200, b"")
    assert client.delete(f"/api/v1/incidents/{ID}").status_code == 405
    assert client.post("/api/v1/incidents", content=b"x" * 300_000).status_code == 405


def test_the_docs_load_nothing_and_hold_behind_a_prefix(client):
    page, prefix = client.get("/docs").text, "http://proxy.test/under/"
    links = re.findall(r'(?:href|src|action)="(?!data:)([^"]*)"', page)
    assert "./api/v1/timeline" in links
    assert all(urljoin(f"{prefix}docs", link).startswith(prefix) for link in links)
    assert all(f'id="{link[1:]}"' in page for link in links if link.startswith("#"))
    assert urljoin(f"{prefix}openapi.json", client.get("/openapi.json").json()["servers"][0]["url"]) == prefix


def test_the_docs_describe_the_records_as_they_are_sent(client):
    records = client.get("/openapi.json").json()["components"]["schemas"]
    assert records["Change"]["required"] == ["name", "from", "to", "direction"]
    assert records["Report"]["required"] == list(report_to_json(REPORT))


@pytest.mark.parametrize(
    "path, status, shown",
    [
        ("/nothing", 404, "Not Found"),
        ("/?range=year", 422, "range: Input should be"),
        ("/api/v1/incidents/%3Cimg%20src=x%3E/report", 404, "no incident has the id &#39;&lt;img src=x&gt;&#39;"),
        ("/api/v1/incidents/a%2Fb/", 404, "Not Found"),
    ],
)
def test_a_browser_gets_a_page_for_an_error_with_a_link_that_holds_behind_a_prefix(client, path, status, shown):
    page = client.get(path, headers=BROWSER)
    assert (page.status_code, page.headers["content-type"]) == (status, "text/html; charset=utf-8")
    assert shown in page.text
    (link,) = re.findall(r'<a href="([^"]*)"', page.text)
    assert urljoin(f"http://proxy.test/under{path}", link) == "http://proxy.test/under/"
    assert "detail" in client.get(path, headers={"Accept": "application/json, text/html"}).json()


def test_a_browser_without_the_token_is_asked_for_it_and_gets_a_page(guarded):
    page = guarded.get("/", headers=BROWSER)
    assert page.status_code == 401 and page.headers["www-authenticate"].startswith("Basic")
    assert "<h1>401 Unauthorized</h1>" in page.text and "needs its token" in page.text


def test_the_docs_tell_which_routes_need_the_token(client, guarded):
    assert "security" not in client.get("/openapi.json").json()
    spec = guarded.get("/openapi.json", auth=("anybody", TOKEN)).json()
    assert spec["security"] == [{"bearer": []}, {"basic": []}]
    assert [path for path, one in spec["paths"].items() if "401" not in one["get"]["responses"]] == ["/healthz"]


def test_the_token_guards_everything_but_healthz(guarded):
    assert guarded.get("/healthz").json() == {"status": "ok"}
    for path in [*PATHS, "/nothing", "/healthz/../metrics", "/healthz/"]:
        refusal = guarded.get(path)
        assert refusal.status_code == 401
        assert [value.split()[0] for value in refusal.headers.get_list("www-authenticate")] == ["Basic", "Bearer"]
    for path in PATHS:
        assert guarded.get(path, headers={"Authorization": f"bearer {TOKEN}".encode()}).status_code == 200
        assert guarded.get(path, auth=("anybody", TOKEN)).status_code == 200


@pytest.mark.parametrize(
    "header",
    [
        b"Bearer",
        b"Bearer s3",
        f"Bearer {TOKEN}x".encode(),
        TOKEN.encode(),
        b"Basic \xff=a",
        b"Basic " + base64.b64encode(b"s3"),
    ],
)
def test_a_wrong_token_is_refused(guarded, header):
    assert guarded.get("/metrics", headers={"Authorization": header}).status_code == 401


@pytest.fixture(scope="module")
def api_schema(url):
    config = schemathesis.Config.from_dict({"base-url": url, "request-timeout": 60})
    return schemathesis.openapi.from_url(f"{url}/openapi.json", config=config)


CHECKS = [not_a_server_error, checks.status_code_conformance, checks.content_type_conformance]
CHECKS += [checks.response_schema_conformance]


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_schemathesis_finds_no_error_and_no_undocumented_answer(api_schema, mode):
    tried = set()
    operations = [result.ok() for result in api_schema.get_all_operations()]
    # Without parameters there is nothing to get wrong.
    operations = [one for one in operations if one.query or mode == schemathesis.GenerationMode.POSITIVE]

    @settings(max_examples=80)
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for operation in operations]))
    def check(case):
        tried.add(case.operation.path)
        case.call_and_validate(checks=CHECKS)

    check()
    assert tried == {operation.path for operation in operations} > {"/api/v1/timeline"}


@pytest.mark.parametrize("id_", [ID, "hostile", NUMERIC_ID])
def test_stored_incidents_match_the_docs_too(api_schema, id_):
    api_schema["/api/v1/incidents/{id}"]["GET"].Case(path_parameters={"id": id_}).call_and_validate(checks=CHECKS)
    report = api_schema["/api/v1/incidents/{id}/report"]["GET"]
    for format_ in ("html", "markdown", "text", "json"):
        case = report.Case(path_parameters={"id": id_}, query={"format": format_})
        assert case.call_and_validate(checks=CHECKS).status_code == 200
