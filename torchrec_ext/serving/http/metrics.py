"""The Prometheus metrics of one server."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_BATCH_BUCKETS = (1, 2, 4, 8, 16, 32)


class Metrics:
    """No label takes its value from a client, so the number of series is bounded."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        options: dict = {"namespace": "torchrec_ext", "registry": self.registry}
        self.requests = Counter("requests", "Responses.", ["endpoint", "status"], **options)
        self.latency = Histogram(
            "request_duration_seconds",
            "From a request's headers to its response.",
            ["endpoint"],
            buckets=_LATENCY_BUCKETS,
            **options,
        )
        self.pending = Gauge("pending_requests", "Queued requests.", ["endpoint"], **options)
        self.batch_size = Histogram(
            "batch_requests", "Requests in a batch of /score.", buckets=_BATCH_BUCKETS, **options
        )
        self.candidates = Counter("candidates", "Candidates scored by /score.", **options)
        self.export = Info("export", "The export that is being served.", **options)
        self.loaded_time = Gauge(
            "export_loaded_timestamp_seconds", "When that export was loaded.", **options
        )
        self.reload_failed = Gauge(
            "export_reload_failed", "1 if the newest export was rejected.", **options
        )
