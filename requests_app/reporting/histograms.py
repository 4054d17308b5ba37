from requests_app.reporting.counts import observation  # noqa: F401
