from django.contrib import admin
from django.urls import include, path
from django.views.generic import RedirectView

from reins.static import static_file

urlpatterns = [
    path("", include("requests_app.api.urls")),
    path("", RedirectView.as_view(pattern_name="admin:index")),
    path("admin/", admin.site.urls),
    path("static/<path:name>", static_file),
]

handler400 = "requests_app.api.failures.bad_request"
handler404 = "requests_app.api.failures.not_found"
handler500 = "requests_app.api.failures.server_error"
