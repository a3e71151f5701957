"""What Prometheus is told. Use it only on the event loop: the engine is not thread-safe."""

import collections
from collections.abc import Callable, Iterator

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from executor.api.reasons import Reason
from executor.engine.limits import seconds
from executor.engine.local import LocalService
from executor.engine.run.call import Call
from executor.server import errors
from executor.server.sizing import Sizing
from executor.v1 import executor_pb2 as pb

from .logs import kill_cause, status_name

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)


class Metrics:
    def __init__(self, engine: LocalService, sizes: Sizing) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._engine = engine
        self._kills = collections.Counter[tuple[str, str]]()
        self._registry = registry = CollectorRegistry()
        self._executions = Counter(
            "executor_executions", "Executions that have ended.", ["status"], registry=registry
        )
        # A series that starts at zero shows its first event in rate().
        for status in pb.Status.values():
            self._executions.labels(status_name(pb.ExecuteResponse(status=status)))
        self._cpu = Counter("executor_cpu_seconds", "CPU time of executions.", registry=registry)
        self._queue_time = self._histogram("queue", "From a request to the start of its code.")
        self._run_time = self._histogram("run", "Wall-clock time of the code.")

        scheduler, host = engine.scheduler, engine.host
        self._gauge("running", "Executions that have a turn.", lambda: scheduler.running)
        self._gauge("queued", "Those that wait.", lambda: scheduler.admitted - scheduler.running)
        self._gauge("sessions", "Open sessions.", lambda: len(engine.sessions))
        self._gauge("spares", "Sealed sandboxes that wait for work.", lambda: host.pool.spares)
        self._gauge("memory_bytes", "In use by all sandboxes.", host.enforcer.memory_bytes)
        self._gauge("max_running", "--max-running.", lambda: sizes.running)
        self._gauge("max_queued", "--max-queued.", lambda: sizes.queued)
        self._gauge("max_sessions", "--max-sessions.", lambda: sizes.sessions)
        self._gauge("max_memory_bytes", "--total-memory.", lambda: sizes.total_memory_bytes)
        ProcessCollector(registry=registry)
        registry.register(self)

    def observe(self, call: Call) -> None:
        response = call.response
        if cause := kill_cause(call):
            self._kills[call.caller.tenant, cause] += 1
        self._executions.labels(status_name(response)).inc()
        if response.status:
            waited = response.started_at.ToNanoseconds() - response.created_at.ToNanoseconds()
            self._queue_time.observe(waited / 1e9)
            self._run_time.observe(seconds(response.usage.wall_time))
            self._cpu.inc(seconds(response.usage.cpu_time))

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The counts that are kept elsewhere."""
        refusals = CounterMetricFamily("executor_refusals", "Calls that failed.", labels=["reason"])
        for reason in Reason:
            refusals.add_metric([reason.name], errors.refusals[reason])
        yield refusals
        patrol, tenant = self._engine.scheduler.patrol, ["tenant"]
        kills = CounterMetricFamily(
            "executor_kills", "Code that was stopped.", labels=[*tenant, "cause"]
        )
        background = {(name, "background_memory"): n for name, n in patrol.idle_kills.items()}
        for labels, count in (dict(self._kills) | background).items():
            kills.add_metric(labels, count)
        cpu = CounterMetricFamily("executor_tenant_cpu_seconds", "Of its sandboxes.", labels=tenant)
        for name, nanoseconds in patrol.cpu_ns_by_tenant.items():
            cpu.add_metric([name], nanoseconds / 1e9)
        memory = GaugeMetricFamily("executor_tenant_memory_bytes", "Held now.", labels=tenant)
        for name, size in patrol.memory_by_tenant.items():
            memory.add_metric([name], size)
        yield from (kills, cpu, memory)
        restarts = self._engine.host.pool.restarts
        yield CounterMetricFamily("executor_template_restarts", "Templates restarted.", restarts)

    def _histogram(self, name: str, text: str) -> Histogram:
        name = f"executor_{name}_seconds"
        return Histogram(name, text, buckets=_SECONDS, registry=self._registry)

    def _gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        Gauge(f"executor_{name}", text, registry=self._registry).set_function(read)
