import http.client
import json
import os
import shutil
import signal
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote, urlsplit

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.experiments.stored import stored_group, stored_run
from tests.support import DITASK, ditask, read_json, short, started, write_config

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
NO_NAMES = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
SLOW_TO_REPLACE = """
import os, time
from ding_like.framework import tag

while os.path.exists("hold"):
    time.sleep(0.01)

@tag("learner")
def dawdle(ctx):
    time.sleep(0.1)
"""


@contextmanager
def board():
    Path("runs").mkdir(exist_ok=True)
    with started(DITASK, "board", "runs") as process:
        yield process, process.stdout.readline().strip()
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), "Traceback" in process.stderr.read()) == (130, False)


def ask(address, path, method="GET", token=None):
    parts = urlsplit(address)
    with closing(http.client.HTTPConnection(parts.netloc, timeout=30)) as connection:
        connection.request(method, f"{path}{'&' if '?' in path else '?'}{parts.query if token is None else token}")
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_it_gives_nothing_without_the_token_and_nothing_outside_its_folder():
    stored_group("runs/group", [1, 2])
    stored_run("outside", [123456])
    stored_run("runs/linked log", [1])
    Path("runs/linked log/logs").mkdir()
    Path("runs/linked log/logs/node-0.log").symlink_to(Path("outside/metrics.jsonl").absolute())
    Path("runs/linked").symlink_to(Path("outside").absolute())
    stored_run("runs/damaged", [1])
    Path("runs/damaged/nodes.json").write_text("[1]")
    files = sorted(Path("runs").rglob("*"))
    with board() as (process, address):
        assert [it.laddr.ip for it in psutil.Process(process.pid).net_connections()] == ["127.0.0.1"]
        for path in ("/", "/api/runs", "/api/returns", "/api/run?name=group/0", "/board.js", "/plotly.min.js"):
            assert ask(address, path)[0] == 200
            assert {ask(address, path, token=it) for it in ("", "token=", "token=%C3%A9")} == {(403, "")}
        rows = json.loads(ask(address, "/api/runs")[1])["runs"]
        assert {it["name"]: it["status"] for it in rows} == {
            "damaged": "unreadable",
            "group/0": "finished",
            "group/1": "finished",
        }
        for name in ("../outside", "linked", "linked log", str(Path("outside").absolute()), "damaged"):
            assert ask(address, f"/api/run?name={quote(name)}")[0] == 404
        assert ask(address, "/../outside/config.yaml")[0] == 404
        assert ask(address, "/api/runs", "POST")[0] == 405
        assert "Choose another" in ditask("board", "runs", f"--port={urlsplit(address).port}", code=2).stderr
    assert sorted(Path("runs").rglob("*")) == files


@pytest.fixture
def page():
    options = {"executable_path": shutil.which("chromium"), "args": [*OFFLINE, NO_NAMES]}
    assert options["executable_path"], "the test needs Chromium on the PATH"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, closing(playwright.chromium.launch(**options)) as browser:
        yield browser.new_page()


@pytest.mark.slow
def test_the_page_follows_a_run_and_its_replaced_collector_without_a_reload(page):
    Path("mine.py").write_text(SLOW_TO_REPLACE)
    config = write_config(short("ppo", max_env_step=10**6, use=["mine:dawdle"], user={"note": "<i>y"}))
    flags = f"--config={config}", "--run-dir=runs/<b>x", "--roles=learner+evaluator,collector", "--auto-recover"
    requests, errors, loads = [], [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("load", lambda _: loads.append(1))
    with board() as (_, address):
        page.goto(address)
        expect(page.get_by_text("No runs here yet")).to_be_visible()
        with started(DITASK, "train", *flags) as launcher:
            page.get_by_role("link", name="<b>x", exact=True).click()
            expect(page.locator("#run-title h1")).to_have_text("<b>x")
            expect(page.locator("#config")).to_contain_text("<i>y")
            expect(page.locator("#plan")).to_contain_text("StepCollector")
            expect(page.locator("#times")).to_contain_text("dawdle")
            expect(page.locator("#curves .js-line").first).to_be_attached()
            steps = page.locator("[data-fact=Steps] b")
            expect(steps).not_to_have_text(steps.inner_text())

            cells = page.locator("#nodes tbody tr").nth(1).locator("td")
            expect(cells.nth(6)).to_contain_text("node 0 (learner + evaluator)")
            Path("hold").touch()
            os.kill(pid := read_json("runs/<b>x/nodes.json")[1]["pid"], signal.SIGKILL)
            expect(cells.nth(2)).to_have_text("dead")
            Path("hold").unlink()
            expect(cells.nth(3)).to_have_text("1")
            expect(cells.nth(2)).to_have_text("ok")
            expect(cells.nth(5)).not_to_have_text(str(pid))
            page.locator("#node").select_option("1")
            expect(page.locator("#log")).to_contain_text(f"node 1 has the pid {cells.nth(5).inner_text()}")
            launcher.send_signal(signal.SIGINT)
            expect(page.locator("#run-title .badge")).to_have_text("interrupted")
            launcher.communicate(timeout=60)
    assert (errors, loads) == ([], [1])
    assert {urlsplit(url).netloc for url in requests} == {urlsplit(address).netloc}
