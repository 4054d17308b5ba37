import re

from django.contrib import admin
from django.urls import include, path, re_path
from django.views.generic import RedirectView

from reins.server import static
from requests_app.accounts.passwords import throttled
from requests_app.admin.pages import playground

urlpatterns = [
    path("", include("requests_app.api.urls")),
    path("", RedirectView.as_view(pattern_name="admin:index")),
    path("admin/playground/", admin.site.admin_view(playground), name="playground"),
    path("playground/", RedirectView.as_view(pattern_name="playground")),
    path("account/", include("requests_app.accounts.urls")),
    path("admin/login/", throttled(admin.site.login)),
    path("admin/", admin.site.urls),
    re_path(f"^{re.escape(static.static_path().lstrip('/'))}", static.serve),
]

handler400 = "requests_app.api.failures.bad_request"
handler404 = "requests_app.api.failures.not_found"
handler500 = "requests_app.api.failures.server_error"
