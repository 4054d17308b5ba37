"""Installs Reins outside the checkout, from a wheel and then from a git URL, and checks that each one serves."""

import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from http.cookiejar import CookieJar
from pathlib import Path
from urllib.parse import urlencode

CHECKOUT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)

        def pip(*arguments: str | Path) -> None:
            subprocess.run([folder / "venv/bin/pip", "--quiet", *arguments], check=True, cwd=folder)

        pip("wheel", "--no-deps", CHECKOUT)
        sources = {"wheel": str(next(folder.glob("*.whl"))), "git": f"git+{CHECKOUT.as_uri()}"}
        for name, source in sources.items():
            pip("install", "--constraint", CHECKOUT / "constraints.txt", source)
            check_serving(folder, folder / f"data-{name}", fused=name == "wheel")  # compiling kernels once will do
            pip("uninstall", "--yes", "django-reins")
            print(f"Installed from {name}, Reins serves.", flush=True)


def check_serving(folder: Path, data: Path, fused: bool) -> None:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("REINS_", "DJANGO_"))}
    with subprocess.Popen(
        [folder / "venv/bin/reins", "serve", "--port=0", f"--model={MODEL}"],
        cwd=folder,
        env=inherited | {"REINS_DATA_DIR": str(data), "REINS_FUSED": str(int(fused))},
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            curl = next((line for line in server.stdout if " curl " in line), None)
            assert curl, "reins serve stopped before it was ready"
            reply = json.loads(subprocess.run(curl, shell=True, check=True, capture_output=True).stdout)
            assert reply["usage"]["completion_tokens"] > 0, reply
            credentials = dict(line.split("=", 1) for line in (data / "credentials.env").read_text().splitlines())
            check_admin(re.search(r"http://[^/]+", curl)[0], credentials, reply["id"])
        finally:
            server.terminate()
    assert server.returncode == 0


def check_admin(url: str, credentials: dict[str, str], request_id: str) -> None:
    browser = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor(CookieJar())
    )
    login = f"{url}/admin/login/?next=/admin/requests_app/request/"
    form = {
        "username": credentials["REINS_ADMIN_USER"],
        "password": credentials["REINS_ADMIN_PASSWORD"],
        "csrfmiddlewaretoken": re.search(r'token" value="(\w+)"', browser.open(login).read().decode())[1],
    }
    page = browser.open(login, urlencode(form).encode()).read().decode()
    assert request_id in page
    assert "Abort all live requests" in page

    styles = re.findall(r'href="(/static/[^"]+\.css)"', page)
    assert {"/static/admin/css/base.css", "/static/reins/admin.css"} <= set(styles)
    assert {browser.open(url + style).headers.get_content_type() for style in styles} == {"text/css"}

    assert "/v1/responses" in json.load(browser.open(f"{url}/api/schema/"))["paths"]
    pages = "".join(browser.open(url + path).read().decode() for path in ("/admin/", "/playground/", "/api/docs/"))
    scripts = re.findall(r'src="(/static/[^"]+)"', pages)
    assert {"dashboard.js", "playground.js", "swagger-ui-bundle.js"} <= {Path(script).name for script in scripts}
    assert all("javascript" in browser.open(url + script).headers.get_content_type() for script in scripts)

    try:
        browser.open(f"{url}/static/missing.css")
    except urllib.error.HTTPError as missing:
        assert "DEBUG" not in missing.read().decode()
    else:
        raise AssertionError("a missing file was served")


if __name__ == "__main__":
    main()
