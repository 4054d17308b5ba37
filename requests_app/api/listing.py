"""The filters and the paging of GET /api/requests/."""

from datetime import datetime
from typing import Any

import django_filters as filters
from django.core.exceptions import ValidationError
from django.http import QueryDict
from rest_framework import exceptions, pagination

from requests_app import limits
from requests_app.errors import invalid, quoted
from requests_app.models import Request
from requests_app.models.requests import RequestQuerySet


def _within_the_calendar(moment: datetime) -> None:
    if not 1 < moment.year < 9999:  # converting it to UTC could overflow
        raise ValidationError("Enter a year from 2 to 9998.")


class RequestFilters(filters.FilterSet):
    status = filters.ChoiceFilter(choices=Request.Status.choices)
    abort_reason = filters.ChoiceFilter(choices=Request.Reason.choices)
    label = filters.CharFilter(strip=False)
    user = filters.CharFilter("user__username")
    key = filters.CharFilter("key__public_id")
    end_user = filters.CharFilter(strip=False)
    model = filters.CharFilter(strip=False)
    created_after = filters.IsoDateTimeFilter("created_at", "gte", validators=[_within_the_calendar])
    created_before = filters.IsoDateTimeFilter("created_at", "lt", validators=[_within_the_calendar])


def filtered(requests: RequestQuerySet, query: QueryDict) -> RequestQuerySet:
    chosen = RequestFilters(query, requests)
    for name, messages in chosen.errors.items():
        raise invalid(name, f"cannot be {quoted(query[name])}: {messages[0][:200].rstrip('.')}")
    return chosen.qs


class RequestPages(pagination.CursorPagination):
    ordering = "-id"
    page_size = 100

    def get_page_size(self, request: Any) -> int:
        size = request.query_params.get("page_size") or str(self.page_size)
        if not (size.isdecimal() and len(size) < 19 and int(size) > 0):
            raise invalid("page_size", f"must be an integer from 1 to {limits.PAGE_SIZE}, not {quoted(size)}")
        return min(int(size), limits.PAGE_SIZE)

    def decode_cursor(self, request: Any) -> Any:
        try:
            cursor = super().decode_cursor(request)
            if cursor and cursor.position is not None:
                int(cursor.position)
        except (exceptions.NotFound, ValueError):
            raise invalid("cursor", "must come from a page's `next` or `previous`") from None
        return cursor
