"""Serves the admin's styles and scripts from the installed apps, so that there is no collectstatic step."""

import mimetypes
from pathlib import Path

from django.contrib.staticfiles import finders
from django.core.exceptions import SuspiciousFileOperation
from django.http import Http404, HttpRequest, HttpResponse
from django.views.decorators.cache import cache_control
from django.views.decorators.http import require_safe


@require_safe
@cache_control(public=True, max_age=3600)
def static_file(request: HttpRequest, name: str) -> HttpResponse:
    try:
        found = finders.find(name)
    except SuspiciousFileOperation:
        found = None
    if not found or not Path(found).is_file():
        raise Http404
    return HttpResponse(Path(found).read_bytes(), content_type=mimetypes.guess_type(found)[0])
