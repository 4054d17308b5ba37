"""/api/usage/, /api/audit/ and /metrics."""

from collections.abc import Iterator
from typing import Any

from django.http import HttpResponse, HttpResponseBase
from prometheus_client.exposition import choose_encoder

from requests_app.api import replies
from requests_app.api.base import ApiView
from requests_app.api.control import pages
from requests_app.api.control.filters import AuditFilters, UsageFilters
from requests_app.api.control.serializers import AuditSerializer
from requests_app.api.schemas import PAGING, named, operation, page, results
from requests_app.core import threads
from requests_app.core.reply_memory import Meter
from requests_app.models import AuditEntry, Request
from requests_app.reporting import usage
from requests_app.reporting.metrics import RecordCollector


class UsageView(ApiView):
    get_threads = threads.reports

    @operation("usage", "Sum the usage", results(named("UsageRow")), filters=UsageFilters)
    def get(self, request: Any) -> HttpResponseBase:
        asked = UsageFilters.read(request.query_params, Request.objects.none())

        def build(meter: Meter) -> Iterator[str]:
            rows = usage.report(asked.groups, asked.given, self.caller, meter)
            yield '{"results":'
            yield from replies.json_list(replies.in_groups(rows), meter)
            yield "}"

        return replies.json_reply(self.caller.user.pk, build)


class AuditView(ApiView):
    @operation("audit", "Read the audit trail", page(named("Audit")), filters=AuditFilters, query=PAGING)
    def get(self, request: Any) -> HttpResponseBase:
        self.caller.require("view_auditentry")
        chosen = AuditFilters.read(request.query_params, AuditEntry.objects.select_related("key"), pages.PARAMETERS)
        # An entry lists every request that it stopped, so few are read at once.
        return pages.page(chosen.qs, request, pages.serialized(chosen.queryset, AuditSerializer), at_once=20)


class MetricsView(ApiView):
    @operation("metrics", "Prometheus' metrics", streams=("text/plain", "application/openmetrics-text"))
    def get(self, request: Any) -> HttpResponse:
        self.caller.require("view_engine")
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return HttpResponse(encode(RecordCollector()), content_type=content_type)
