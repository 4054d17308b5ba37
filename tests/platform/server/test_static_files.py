import pytest


def test_a_static_file_is_served_from_its_app_and_can_be_cached(site):
    reply = site.operator.get("/static/reins/reins.js")
    assert "class Reins" in reply.text
    assert reply.headers["Content-Type"].startswith("text/javascript")
    assert "max-age=3600" in reply.headers["Cache-Control"]
    assert site.operator.get(reply.url, headers={"If-None-Match": reply.headers["ETag"]}).status_code == 304


@pytest.mark.parametrize("name", ["missing.css", "reins", "reins/", "%2e%2e/apps.py"])
def test_nothing_but_a_static_file_is_served(site, name):
    assert site.operator.get(f"/static/{name}").status_code == 404
