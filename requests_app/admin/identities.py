"""The links between users and people at the identity provider."""

from typing import Any

from django import forms
from django.conf import settings
from django.contrib import admin
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from requests_app.admin.forms import NoteForm
from requests_app.admin.pages import ReadOnlyAdmin, caller_of, render
from requests_app.core.errors import ApiError
from requests_app.core.writer import writer
from requests_app.models import Identity
from requests_app.operations import identities


class LinkForm(NoteForm):
    field_order = ["user", "subject"]

    user = forms.ModelChoiceField(User.objects.order_by("username"), to_field_name="username")
    subject = forms.CharField(
        max_length=identities.SUBJECT_LENGTH, help_text="The provider's id for the person, which is its claim `sub`."
    )


@admin.register(Identity)
class IdentityAdmin(ReadOnlyAdmin):
    list_display = ["user", "subject", "issuer", "created_at", "expires_at", "refused_at"]
    list_display_links = None
    list_select_related = ["user"]
    fields = ["user", "subject", "issuer"]
    search_fields = ["user__username", "subject"]
    ordering = ["-id"]
    actions = ["unlink_selected"]

    def _may_change_users(self, request: HttpRequest, obj: Any = None) -> bool:
        """A link opens an account as a new password would, so it needs the same permission."""
        return request.user.is_staff and request.user.has_perm("auth.change_user")

    has_unlink_permission = _may_change_users

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self._may_change_users(request) and (bool(settings.REINS_OIDC_ISSUER) or Identity.objects.exists())

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return bool(settings.REINS_OIDC_ISSUER) and self._may_change_users(request)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """Django asks this before it deletes a user. On these pages, `unlink_selected` takes the place of deleting."""
        page = request.resolver_match
        return bool(page and (page.url_name or "").startswith("auth_user_"))

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        if not self._may_change_users(request):
            raise ApiError("permission_denied", "This needs the permission `auth.change_user`.")
        form = LinkForm(request.POST if request.method == "POST" else None)
        if not form.is_valid():
            lead = "The person will sign in as this user. The user's keys go on working."
            return render(request, "form", title="Link a user", opts=self.opts, form=form, lead=lead)
        given = form.cleaned_data
        actor = caller_of(request).as_actor(given["note"])
        writer.submit(identities.link, given["user"], given["subject"], actor).result()
        self.message_user(request, f"Linked {given['user']}.")
        return redirect("admin:requests_app_identity_changelist")

    @admin.action(description="Unlink selected", permissions=["unlink"])
    def unlink_selected(self, request: HttpRequest, queryset: Any) -> None:
        for identity in (chosen := list(queryset)):
            writer.submit(identities.unlink, identity, caller_of(request).as_actor()).result()
        self.message_user(request, f"Unlinked {', '.join(str(identity.user) for identity in chosen)}.")
