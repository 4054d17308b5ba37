from django.contrib import admin

from requests_app.admin import engines, keys, requests

__all__ = ["engines", "keys", "requests"]

admin.site.site_header = admin.site.site_title = "Reins"
admin.site.index_title = "Operations"
admin.site.site_url = None
