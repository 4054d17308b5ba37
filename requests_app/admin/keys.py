from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.template.defaultfilters import pluralize
from django.template.response import TemplateResponse

from requests_app import keys
from requests_app.admin.read_only import ReadOnlyAdmin
from requests_app.models import ApiKey


class NewKeyForm(forms.Form):
    user = forms.ModelChoiceField(User.objects.filter(is_active=True).order_by("username"))
    name = forms.CharField(max_length=100, help_text="What the key is for.")


@admin.register(ApiKey)
class ApiKeyAdmin(ReadOnlyAdmin):
    list_display = fields = ("public_id", "name", "user", "works", "created_at", "revoked_at")
    list_filter = [("revoked_at", admin.EmptyFieldListFilter), "user"]
    list_select_related = ["user"]
    search_fields = ["public_id", "name", "user__username"]
    ordering = ["-id"]
    actions = ["revoke_selected"]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("requests_app.add_apikey")

    def has_revoke_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("requests_app.revoke_apikey")

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        """The secret is in this one reply: not in a redirect's message, which would put it in a cookie."""
        if not self.has_add_permission(request):
            raise PermissionDenied
        form = NewKeyForm(request.POST if request.method == "POST" else None)
        page = {"title": "Add API key", "opts": self.opts, "form": form}
        if form.is_valid():
            key, secret = keys.issue(form.cleaned_data["user"], form.cleaned_data["name"])
            self.log_addition(request, key, "Created.")
            page |= {"title": "New API key", "key": key, "secret": secret}
        return TemplateResponse(request, "reins/new_key.html", self.admin_site.each_context(request) | page)

    @admin.action(description="Revoke selected", permissions=["revoke"])
    def revoke_selected(self, request: HttpRequest, queryset: Any) -> None:
        working = list(queryset.filter(revoked_at=None))
        count = keys.revoke(queryset)
        for key in working:
            self.log_change(request, key, "Revoked.")
        self.message_user(request, f"Revoked {count} key{pluralize(count)}.")

    @admin.display(boolean=True)
    def works(self, key: ApiKey) -> bool:
        return key.revoked_at is None and key.user.is_active
