from requests_app.core.errors import first_line  # noqa: F401
