"""What `GET /metrics` tells Prometheus."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from czsl_runtime.drift import DRIFT_KINDS
from czsl_runtime.results import Answer
from czsl_runtime.server.reloading import Reloader
from czsl_runtime.server.worker import Worker


class Metrics(Collector):
    """One server's `registry`. The model, its drift and its reloads are read when it is scraped."""

    def __init__(self, worker: Worker, reloader: Reloader) -> None:
        self._worker = worker
        self._reloader = reloader
        self.registry = registry = CollectorRegistry()
        self.waiting = Gauge("czsl_requests_waiting", "Requests that are being read or answered", registry=registry)
        self._requests = Counter("czsl_requests", "Requests to /predict", ["status"], registry=registry)
        self._seconds = Histogram("czsl_request_seconds", "Time to answer a good request", registry=registry)
        self._answers = Counter("czsl_answers", "Answers given", ["state", "object", "unsure"], registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def count_answers(self, answers: Sequence[Answer], seconds: float) -> None:
        """Record a request that succeeded."""
        self._requests.labels("200").inc()
        self._seconds.observe(seconds)
        for answer in answers:
            self._answers.labels(*answer.pair, str(answer.unsure).lower()).inc()

    def count_failure(self, status: int) -> None:
        """Record a request that did not."""
        self._requests.labels(str(status)).inc()

    def collect(self) -> Iterator[Metric]:
        """Describe the model in service."""
        predictor = self._worker.model.predictor
        labels = {"model": str(predictor.model), "backend": predictor.backend}
        yield InfoMetricFamily("czsl_model", "The bundle in service", labels)
        yield CounterMetricFamily("czsl_batches", "Groups of requests answered together", self._worker.rounds)
        reloads = CounterMetricFamily("czsl_reloads", "Replacements of the bundle", labels=["result"])
        for result, count in self._reloader.results.items():
            reloads.add_metric([result], count)
        yield reloads
        if (changes := predictor.drift) is not None:
            drift = GaugeMetricFamily("czsl_drift", "1 if recent images have drifted in this", labels=["kind"])
            for kind in DRIFT_KINDS:
                drift.add_metric([kind], int(kind in changes))
            yield drift
