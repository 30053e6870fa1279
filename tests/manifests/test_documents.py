import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from oomwatch.manifests.documents import MAX_BYTES, read_documents
from oomwatch.manifests.values import to_yaml
from oomwatch.records.errors import UserError

GOOD = "kind: Service\nmetadata:\n  name: a\n"


def read(text):
    return read_documents("in.yaml", text.encode() if isinstance(text, str) else text)


def test_documents_keep_their_text_and_know_their_lines():
    text = (
        f"# head\n---\n{GOOD}--- # second\n---\nkind: List\nitems:\n- kind: Pod\n  note: |\n    ---\n- kind: Job\n...\n"
    )
    documents = read(text)
    assert "".join(each.text for each in documents) == text
    assert [(each.line, [one["kind"] for one in each.objects]) for each in documents] == [
        (1, []),
        (2, ["Service"]),
        (6, []),
        (7, ["Pod", "Job"]),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_what_windows_saves_is_read(encoding):
    documents = read(f"{GOOD}---\n{GOOD}".replace("\n", "\r\n").encode(encoding))
    assert [each.value for each in documents] == [yaml.safe_load(GOOD)] * 2


def test_json_objects_may_follow_each_other():
    one = {"kind": "Pod", "text": "\U0001f600 / on", "port": 80, "yes": True, "number": "1e3", "nothing": None}
    documents = read(json.dumps(one, indent="\t") + "\n" + json.dumps(one))
    assert [yaml.safe_load(to_yaml(each.value)) for each in documents] == [one, one]
    assert '"1e3"' in to_yaml(documents[0].value)


@pytest.mark.parametrize("value", ["on", "y", "0755", "0o7", "1e3", "1_000", "1:30", "2024-01-01", "=", "1.10", ".inf"])
@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_a_scalar_is_written_as_it_was_read(value, quote):
    text = f"kind: A\n{quote}{value}{quote}: {quote}{value}{quote}\n"
    assert to_yaml(read(text)[0].value) == text


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.text(st.sampled_from(" \n\t#:-'\"\\a.{\r\x85\u2028é"), max_size=8), st.sampled_from([None, *"'\"|>"]))
def test_any_text_keeps_its_value(text, style):
    written = yaml.safe_dump({"kind": "A", "text": text}, default_style=style)
    assert yaml.safe_load(to_yaml(read(written)[0].value)) == yaml.safe_load(written)


def test_an_alias_is_a_copy_and_a_merge_yields_to_own_keys():
    value = read("kind: A\na: &a {list: [1], x: 1}\nb: *a\nc: {<<: *a, x: !!str 2}\n")[0].value
    value["a"]["list"].append("more")
    written = yaml.safe_load(to_yaml(value))
    assert (written["b"], written["c"]) == ({"list": [1], "x": 1}, {"list": [1], "x": "2"})


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("spec:\n  a: 1\n b: 2\n", "line 7, is not YAML"),
        ("spec:\n\ta: 1\n", "line 6, is not YAML: it is indented with a tab"),
        ("a: 1\n```\n", "line 6, is not YAML: nothing can start with '`'"),
        ('a: "open\nb: 1\nc: 2\n', "line 5, is not YAML"),
        ("a: [1, 2\nb: 1\nc: 2\n", "line 5, is not YAML"),
        ("a: 1\nno colon\nb: 1\n", "line 6, is not YAML"),
        ("a: é\nb: \x00\n", "line 6, is not YAML: control characters"),
        ("a: *missing\n", r"line 5, is not YAML: \*missing names no anchor"),
        ("a: &a [*a]\n", "line 5, .*names no anchor"),
        ("a: 1\nname: {{ .Values.name }}\n", "line 6, .*helm template"),
        ("{{- if .Values.on }}\na: 1\n", "line 5, .*helm template"),
        ("a: 1\nNOTES:\nThank you.\n", "line 7, .*Helm's NOTES"),
        ("a: " + "[" * 200, "line 5, is nested more than 100"),
        pytest.param(BOMB, "aliases that expand", id="aliases"),
    ],
)
def test_bad_yaml_is_refused_with_its_line(text, message):
    with pytest.raises(UserError, match=f"^in.yaml, .*{message}"):
        read(f"{GOOD}---\n{text}")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"replicas: 2\n", "line 1, is not a Kubernetes object"),
        (b"kind: A\nname: \xe9\n", "line 2, is not UTF-8"),
        (b'{\n"kind": "A",\n"a": 1\n"b": 2}', "line 4, is not YAML"),
        pytest.param(b'{"kind": "A", "a":' + b"[" * 200 + b"]" * 200 + b"}", "nested more than", id="deep"),
        pytest.param(b"#" * (MAX_BYTES + 1), "larger than 32 MiB", id="large"),
    ],
)
def test_other_input_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        read(data)
