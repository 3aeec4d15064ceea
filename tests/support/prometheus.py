"""Reading a gateway's metrics: directly, or through a throwaway Prometheus."""

import shutil
import subprocess
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.harness import until
from tests.support.postgres import free_port

TOKEN = "a-token-for-scrapes-0123456789"


def require(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed: `apt-get install prometheus`, or use Homebrew.")
    return program


class Scrape:
    def __init__(self, text):
        self.text = text
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]

    def where(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def sum(self, name, **labels):
        found = self.where(name, **labels)
        return sum(sample.value for sample in found) if found else None


async def scrape(gateway):
    """The gateway must have been started with TOKEN as TALLYGATE_METRICS_TOKEN."""
    headers = {"authorization": f"Bearer {TOKEN}", "connection": "close"}
    answer = await gateway.get("/metrics", headers)
    assert answer.status == 200, answer.content
    return Scrape(answer.content.decode())


@asynccontextmanager
async def prometheus(gateway, rule_files=()):
    """Scrapes the gateway five times a second. Gives a function that runs a query."""
    job = {"job_name": "tallygate", "authorization": {"credentials": TOKEN}}
    job["static_configs"] = [{"targets": [gateway.url.removeprefix("http://")]}]
    intervals = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    config = {"global": intervals, "scrape_configs": [job], "rule_files": [*map(str, rule_files)]}
    Path("prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    command = [require("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]

    async def query(expression):
        url = f"http://{address}/api/v1/query"
        async with gateway.http.post(url, data={"query": expression}) as reply:
            assert reply.status in (200, 503), await reply.text()
            return (await reply.json())["data"]["result"] if reply.ok else []

    async def has_scraped():
        assert server.poll() is None, Path("prometheus.log").read_text()
        with suppress(aiohttp.ClientConnectionError):
            return await query("up == 1")

    with open("prometheus.log", "w") as log:
        server = subprocess.Popen([*command, f"--web.listen-address={address}"], stderr=log)
    try:
        await until(has_scraped, 60)
        yield query
    finally:
        server.kill()
        server.wait()
