"""Which permissions a user has just now."""

import json

from django.db import connection
from django.utils import timezone

from requests_app.models import Identity

# Each permission, with the group that gives it. A row with no permission has the groups of a claim instead.
_GRANTED = f"""
    SELECT type.app_label || '.' || permission.codename, given.group_id, NULL
    FROM auth_permission AS permission JOIN django_content_type AS type ON type.id = permission.content_type_id
    JOIN (
        SELECT permission_id, 0 AS group_id FROM auth_user_user_permissions WHERE user_id = %s
        UNION ALL
        SELECT permission_id, group_id FROM auth_group_permissions JOIN auth_user_groups USING (group_id)
        WHERE user_id = %s
    ) AS given ON given.permission_id = permission.id
    UNION ALL
    SELECT NULL, NULL, "groups" FROM {Identity._meta.db_table} WHERE user_id = %s AND (%s OR expires_at <= %s)
"""


def granted(user: int, lasting_only: bool = False) -> set[str]:
    """The permissions of a user who is no superuser. The groups of a claim count only until its sign-in expires.

    It is plain SQL, since building ModelBackend's two queries would slow an abort by a fifth.
    """
    now = connection.ops.adapt_datetimefield_value(timezone.now())
    with connection.cursor() as cursor:
        rows = cursor.execute(_GRANTED, [user, user, user, lasting_only, now]).fetchall()
    lapsed = {group for _, _, groups in rows if groups for group in json.loads(groups)}
    return {name for name, group, _ in rows if name and group not in lapsed}
