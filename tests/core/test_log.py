import itertools
import logging

import pytest

from czsl_core import log


@pytest.mark.parametrize(("total", "said"), [(10, []), (603, ["The pass will take about 20 minutes more. Be quick."])])
def test_long_work_is_forecast_once_from_its_first_items(monkeypatch, caplog, total, said):
    seconds = itertools.count(step=2)
    monkeypatch.setattr(log.time, "monotonic", lambda: next(seconds))
    with caplog.at_level(logging.INFO, "czsl"):
        assert list(log.log_time_estimate(range(total), total, "The pass", "Be quick.")) == list(range(total))
    assert caplog.messages == said
