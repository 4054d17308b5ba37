"""Every stored session names this backend by its path, so moving or renaming it would sign everyone out."""

from typing import Any

from django.contrib.auth.backends import ModelBackend
from django.utils import timezone

from requests_app.auth.grants import granted
from requests_app.models import Identity


class PermissionBackend(ModelBackend):
    """Django's users and permissions, less whatever came from a single sign-on that has expired or was refused."""

    def get_all_permissions(self, user_obj: Any, obj: Any = None) -> set[str]:
        if user_obj.is_active and not user_obj.is_superuser and not hasattr(user_obj, "_perm_cache"):
            user_obj._perm_cache = granted(user_obj.pk)
        return super().get_all_permissions(user_obj, obj)

    def user_can_authenticate(self, user: Any) -> bool:
        return super().user_can_authenticate(user) and not Identity.objects.refused().filter(user=user).exists()

    def get_user(self, user_id: Any) -> Any:
        """A linked user may come back with a password. They are then no longer staff by a claim that has expired."""
        user = super().get_user(user_id)
        if user and user.is_staff and not user.is_superuser and not self.get_all_permissions(user):
            expired = user.identities.filter(expires_at__lte=timezone.now())
            user.is_staff = not any(expired.values_list("groups", flat=True))
        return user
