"""The links between users and people at the identity provider."""

from typing import Any

from django import forms
from django.conf import settings
from django.contrib import admin
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse

from requests_app.admin import questions
from requests_app.admin.actions import ActionsAdmin
from requests_app.admin.edits import EditForm
from requests_app.admin.pages import go_back
from requests_app.admin.questions import Touched
from requests_app.auth.callers import Actor
from requests_app.core.errors import ApiError
from requests_app.models import Identity
from requests_app.operations import identities


@admin.register(Identity)
class IdentityAdmin(ActionsAdmin):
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

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        if not self._may_change_users(request):
            raise ApiError("permission_denied", "This needs the permission `auth.change_user`.")
        subject_help = "The provider's id for the person, which is its claim `sub`."
        fields = {
            "user": forms.ModelChoiceField(User.objects.order_by("username"), to_field_name="username"),
            "subject": forms.CharField(max_length=identities.SUBJECT_LENGTH, help_text=subject_help),
        }
        form = EditForm(request, fields, {})

        def link(actor: Actor) -> tuple[Identity, list[Touched]]:
            user, subject = form.cleaned_data["user"], form.cleaned_data["subject"]
            others = Identity.objects.filter(issuer=settings.REINS_OIDC_ISSUER, subject=subject).exclude(user=user)
            touched = _unlinked(others)
            return identities.link(user, subject, actor), touched

        if form.is_valid() and (identity := form.attempt(link)):
            return self.done(request, f"Linked {identity.user}.")
        lead = "The person will sign in as this user. The user's keys go on working."
        return form.page(title="Link a user", lead=lead, back=self.list_url(request))

    @admin.action(description="Unlink selected", permissions=["unlink"])
    def unlink_selected(self, request: HttpRequest, queryset: Any) -> HttpResponse:
        form, back = EditForm(request, {}, {}, is_sent=questions.is_answer(request)), request.get_full_path()

        def unlink(actor: Actor) -> tuple[list[str], list[Touched]]:
            chosen, touched = list(queryset.all()), _unlinked(queryset)
            for identity in chosen:
                identities.unlink(identity, actor)
            return [str(identity.user) for identity in chosen], touched

        if form.is_valid() and (names := form.attempt(unlink)) is not None:
            self.message_user(request, f"Unlinked {', '.join(names) or 'nobody'}.")
            return go_back(request, back)
        page: dict[str, Any] = {"title": "Unlink", "carried": questions.selection(request), "back": back}
        return questions.ask(request, _unlinked(queryset), form=form, **page)


def _unlinked(chosen: Any) -> list[Touched]:
    lines = [f"{each.user}, who is {each.subject}" for each in chosen.select_related("user").order_by("pk")]
    return [Touched("These users lose their single sign-on, and the groups that it gave", lines)]
