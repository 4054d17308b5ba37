from django.conf import settings
from django.contrib.auth.views import LogoutView
from django.urls import path

from requests_app.accounts import pages, passwords

urlpatterns = [
    path("", pages.account, name="account"),
    path("revoke/", pages.revoke, name="account-revoke"),
    path("password/", passwords.change, name="account-password"),
    path("sign-out/", LogoutView.as_view(next_page="admin:login"), name="sign-out"),
]

if settings.REINS_OIDC_ISSUER:
    from requests_app.accounts import sign_on  # It needs the optional libraries.

    # The server computes the pages under sign-on/ on threads of their own, because they wait for the provider.
    urlpatterns += [
        path("sign-on/", sign_on.start, name="sign-on"),
        path("sign-on/callback/", sign_on.callback, name="sign-on-callback"),
    ]
