"""The part of docs/selling.md that needs an engine."""

from tests.support.guide import START, follow

FORECAST = b"""#!/bin/sh
printf 'Connection: close\\r\\n\\r\\n%s with %s' "$QUERY_STRING" "$API_KEY"
"""


def test_a_stock_image_with_a_secret(engine, tmp_path):
    stock = engine.publish(labels={}, files={"www/cgi-bin/forecast": FORECAST})
    ours = {
        "registry.example/weather:1": stock,
        "registry.example": engine.registry,
        "/forecast": "/cgi-bin/forecast",
    }
    answers, fees = follow("A stock image with a secret", tmp_path, ours, [START])
    assert (answers, fees) == ("city=Leeds with your-secret-key", [("forecast", 5000)])
    assert "your-secret-key" not in (tmp_path / "manager.log").read_text()
