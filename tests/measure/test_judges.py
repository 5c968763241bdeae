"""An endpoint that allows no temperature."""

import json
from io import BytesIO
from urllib.error import HTTPError

import pytest

from xsagpt.measure.judges import Endpoint
from xsagpt.system.console import UserError


def test_a_judge_can_be_asked_with_no_temperature(monkeypatch):
    def endpoint(request, timeout):
        if "temperature" in json.loads(request.data):
            raise HTTPError(request.full_url, 400, "", {}, BytesIO(b"Unsupported: 'temperature'"))
        return BytesIO(b'{"choices": [{"message": {"content": "yes"}}]}')

    monkeypatch.setattr("urllib.request.urlopen", endpoint)
    with pytest.raises(UserError, match="status 400.*judge_temperature=None"):
        Endpoint("http://127.0.0.1/v1", "strict")
    assert Endpoint("http://127.0.0.1/v1", "strict", temperature=None).ask("Is it?") == 1
