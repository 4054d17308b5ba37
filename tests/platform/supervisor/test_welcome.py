import pytest
from django.contrib.auth.models import User

from reins.supervisor import welcome
from requests_app.auth.callers import Caller


@pytest.fixture
def first_start(db, settings, tmp_path, monkeypatch):
    settings.REINS_DATA_DIR = tmp_path
    for name in ("DJANGO_SUPERUSER_USERNAME", "DJANGO_SUPERUSER_PASSWORD"):
        monkeypatch.delenv(name, raising=False)

    def start():
        welcome.create_first_credentials()
        return dict(line.split("=", 1) for line in (tmp_path / "credentials.new").read_text().splitlines())

    return start


def test_an_ordinary_user_called_admin_is_not_promoted(first_start):
    User.objects.create(username="admin")
    assert first_start()["REINS_ADMIN_USER"] == User.objects.get(is_superuser=True).username == "admin2"


@pytest.mark.slow
def test_the_operators_own_name_and_password_are_taken_and_the_password_is_not_written(first_start, monkeypatch):
    monkeypatch.setenv("DJANGO_SUPERUSER_USERNAME", "olga")
    monkeypatch.setenv("DJANGO_SUPERUSER_PASSWORD", "her own")
    assert "REINS_ADMIN_PASSWORD" not in first_start()
    assert User.objects.get(username="olga", is_superuser=True).check_password("her own")


def test_an_admin_made_beforehand_gets_the_first_key_and_only_one(first_start):
    olga = User.objects.create_superuser("olga")
    values = first_start()
    assert (Caller.with_key(values["REINS_API_KEY"]).user, first_start(), User.objects.count()) == (olga, values, 1)
