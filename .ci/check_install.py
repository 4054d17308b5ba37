"""Installs Reins outside the checkout, and checks that it serves a real model, the admin and the static files.

Usage: python3 .ci/check_install.py [--git]

With no argument, it builds a wheel and installs only that. The dependencies come from the checkout's .venv, which must
exist, and the model runs without the compiled kernels, so the check is quick.

With --git, it installs the last commit from a git URL, with all of its dependencies, as docs/guides/serve.md says. That
also finds a dependency that is not declared, and compiles the kernels from the installed package. It takes minutes.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
import zipfile
from http.cookiejar import CookieJar
from pathlib import Path
from urllib.parse import urlencode

CHECKOUT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IGNORED = {"DATABASE_URL", "REDIS_URL", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--git", action="store_true", help="install from a git URL, and not from a wheel")
    from_git = parser.parse_args().git
    os.environ["PIP_COMPILE"] = "false"
    for name in [name for name in os.environ if name.startswith(("REINS_", "DJANGO_")) or name in IGNORED]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (install_from_git if from_git else install_from_wheel)(folder / "venv")
        check_serving(folder, fused=from_git)
    print(f"Installed from a {'git URL' if from_git else 'wheel'}, Reins serves.")


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=CHECKOUT).stdout


def install_from_git(venv: Path) -> None:
    run(sys.executable, "scripts/prepare_venv.py", venv)
    run(venv / "bin/pip", "install", "--constraint=constraints.txt", f"git+{CHECKOUT.as_uri()}")


def install_from_wheel(venv: Path) -> None:
    python = CHECKOUT / ".venv/bin/python"
    run(python, "-m", "pip", "wheel", "--no-deps", f"--wheel-dir={venv.parent}", ".")
    [wheel] = venv.parent.glob("*.whl")
    sources = run("git", "ls-files", "platform", "inference", "requests_app", "templates").splitlines()
    expected = {re.sub("^templates/", "reins/templates/", name.removeprefix("platform/")) for name in sources}
    missing = expected - set(zipfile.ZipFile(wheel).namelist())
    assert not missing, f"the wheel lacks {sorted(missing)}"

    run(python, "-m", "venv", "--without-pip", venv)
    run(python, "-m", "pip", f"--python={venv}/bin/python", "install", "--no-deps", wheel)
    # Python ignores .pth files in a folder that is added this way, so the checkout's own sources stay out of reach.
    dependencies = run(python, "-c", "import django; print(django.__path__[0].removesuffix('django'))")
    [site_packages] = venv.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(dependencies)


def check_serving(folder: Path, fused: bool) -> None:
    data = folder / "data"
    with subprocess.Popen(
        [folder / "venv/bin/reins", "serve", "--port=0", f"--model={MODEL}"],
        cwd=folder,
        env=os.environ | {"REINS_DATA_DIR": str(data), "REINS_FUSED": str(int(fused))},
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
    scripts = re.findall(r'<script [^>]*src="(/static/[^"]+)"', pages)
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
