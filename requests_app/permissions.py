"""Every stored session names this backend by its path, so moving or renaming it would sign everyone out."""

from typing import Any

from django.contrib.auth.backends import ModelBackend
from django.db import connection

_GRANTED = """
    SELECT type.app_label || '.' || permission.codename
    FROM auth_permission AS permission JOIN django_content_type AS type ON type.id = permission.content_type_id
    WHERE permission.id IN (
        SELECT permission_id FROM auth_user_user_permissions WHERE user_id = %s
        UNION ALL
        SELECT permission_id FROM auth_group_permissions JOIN auth_user_groups USING (group_id) WHERE user_id = %s
    )
"""


class PermissionBackend(ModelBackend):
    """Django's permissions, read with plain SQL: building ModelBackend's two queries would slow an abort by a fifth."""

    def get_all_permissions(self, user_obj: Any, obj: Any = None) -> set[str]:
        if user_obj.is_active and not user_obj.is_superuser and not hasattr(user_obj, "_perm_cache"):
            with connection.cursor() as cursor:
                cursor.execute(_GRANTED, [user_obj.pk] * 2)
                user_obj._perm_cache = {name for (name,) in cursor.fetchall()}
        return super().get_all_permissions(user_obj, obj)
