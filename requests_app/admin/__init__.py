from django.contrib import admin

from requests_app.admin import audit, batches, erasure, identities, keys, pauses, reports, requests, teams, webhooks  # noqa: F401

admin.site.site_header = admin.site.site_title = "Reins"
admin.site.index_title = "Dashboard"
admin.site.index_template = "reins/dashboard.html"
admin.site.site_url = None
admin.site.enable_nav_sidebar = False
