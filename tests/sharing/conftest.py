import pytest

import traceattn


@pytest.fixture
def no_html(monkeypatch):
    """The page takes most of an archive's time."""
    monkeypatch.setattr("traceattn.render.html.to_page", lambda *_: "")
    monkeypatch.setattr(traceattn.Report, "_figures", lambda _: [])
