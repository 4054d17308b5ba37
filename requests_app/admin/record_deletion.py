"""The page on which a response's owner deletes its texts. An operator erases anyone's, on the page of erasures."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse

from requests_app.admin import questions
from requests_app.admin.pages import caller_of, go_back, url
from requests_app.admin.questions import Touched
from requests_app.auth.callers import Caller
from requests_app.core.errors import ApiError
from requests_app.models import Request
from requests_app.operations import deleting


def is_allowed(caller: Caller, record: Request) -> bool:
    return record.endpoint == Request.Endpoint.RESPONSES and record.user_id == caller.user.pk


def page(http: HttpRequest, record: Request) -> HttpResponse:
    caller, back = caller_of(http), url("request_change", record.pk)
    if not is_allowed(caller, record):
        raise ApiError("permission_denied", "Only a response can be deleted, and only by its owner.")
    touched = [Touched("Its input and output are removed for good", [f"{record.public_id}, of {record.user}"])]
    if questions.has_agreed_to(http, touched):
        deleting.delete_response(record, caller)
        messages.success(http, f"Deleted the texts of {record.public_id}.")
        return go_back(http, back)
    lead = (
        "If it is live, it is aborted first. Its record and counts stay,"
        " and so do the copies in later responses and in a batch's files."
    )
    return questions.ask(http, touched, title="Delete this response", lead=lead, verb="Delete", back=back)
