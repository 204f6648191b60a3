import pytest

from search.tracking.records import is_local_uri, redact_secrets


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("https://ann:s%40fe@host:80/x", "https://ann:***@host:80/x"),
        ("postgresql://ann:a@b/c@host/db", "postgresql://ann:***@host/db"),
        ("https://t0ken@host", "https://***@host"),
        ("mysql://host/db?user=ann&password=safe&x=1", "mysql://host/db?user=ann&password=***&x=1"),
        ("http://host:5000", "http://host:5000"),
    ],
)
def test_secrets_are_redacted(uri, expected):
    assert redact_secrets(uri, uri) == expected


def test_only_local_paths_are_local_uris():
    assert all(map(is_local_uri, ["/runs", "file:///runs", "runs"]))
    remote = [
        "http://127.0.0.1",
        "databricks",
        "file://host/runs",
        "mlflow-artifacts:/1",
        "dbfs:/x",
    ]
    assert not any(map(is_local_uri, remote))
