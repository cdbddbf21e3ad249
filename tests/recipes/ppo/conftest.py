import pytest

from objectives.recipes.run.report import Report


@pytest.fixture(autouse=True)
def without_curves(monkeypatch):
    monkeypatch.setattr(Report, "draw_curve", lambda _: None)  # it takes longer than a tiny run
