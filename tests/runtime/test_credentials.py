"""A URL's credentials reach the server, and no file that another user can read."""

import base64
import json
import os
import re
import sys
from pathlib import Path

import pytest

from otter.config.load import merge_layers
from otter.runtime.credentials import CredentialMask, restore_credentials
from otter.runtime.errors import OtterError, redact_credentials
from tests.commands import run_otter, run_snakemake
from tests.data.server import serve_directory
from tests.workflow.small import SMALL

URLS = [
    "https://host/a.zarr?token=Xyzzy",
    "https://host/a.zarr?Xyzzy",
    "https://user:Xyzzy@host/a.nc",
    "https://user:p@ss'Xyzzy@host/it's a.nc?a=b'Xyzzy&é=Xyzzy",
]


@pytest.mark.parametrize("url", URLS)
def test_messages_have_no_credentials(url):
    assert "Xyzzy" not in redact_credentials(f"Cannot read '{url}' now.") + str(OtterError(url))


@pytest.mark.parametrize("url", [*URLS, 'https://host/a.nc?a="Xyzzy\\'])
def test_a_job_restores_the_masked_arguments(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, getattr(sys, name))
    arguments = [url, json.dumps({"location": url}), json.dumps([url], ensure_ascii=False)]
    masked = [CredentialMask({"forecasts": [{"path": url}]}).apply(word) for word in arguments]
    assert "Xyzzy" not in str(masked) and masked[0] == CredentialMask(url).apply(url)
    assert restore_credentials(masked) == arguments and list_public_files(tmp_path) == []


def test_an_unexpected_error_of_a_job_has_no_credentials(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = CredentialMask(URLS[0]).apply(json.dumps({"attempts": URLS[0]}))
    output = run_otter(tmp_path, "job", "index", source, "{}", "index.npz", succeeds=False)
    assert "https://host/a.zarr" in output and "Xyzzy" not in output


def list_public_files(directory):
    paths = []
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if Path(parent, name).stat().st_mode & 0o011]
        paths += [path for name in names if (path := Path(parent, name)).stat().st_mode & 0o044]
    return paths


@pytest.mark.slow
def test_the_workflow_writes_credentials_only_to_its_private_directory(tmp_path):
    (served := tmp_path / "served").mkdir()
    (directory := tmp_path / "work").mkdir()
    run_otter(served, "job", "simulate", '{"frames": 80}', "truth.zarr")
    scores = [f"results/demo/scores/{name}/metrics.csv" for name in ("base", "rival")]
    settings = merge_layers(SMALL, {"runs": {"otter": None}, "ablations": {"gelu": None}})
    with serve_directory(served) as server:
        data = f"data={server.url}/truth.zarr?token=Xyzzy1"
        weights = "results/demo/runs/base"
        run_snakemake(directory, f"{weights}/cost.json", "-p", "--config", data, settings=settings)
        starts = ("--start", "2000-01-18..2000-01-19/12h", "--lead", "1d", "--out", served / "rival.nc")
        run_otter(directory, "forecast", "--model", weights, "--input", data.partition("=")[2], *starts)
        rival = {"path": server.url.replace("://", "://user:Xyzzy2@") + "/rival.nc"}
        (config := tmp_path / "private.yaml").write_text(json.dumps({"forecasts": {"rival": rival}}))
        options = ["--configfile", config, "--config", data]
        table = "results/demo/tables/deterministic.csv"
        output = run_snakemake(directory, *scores, table, "bundle_scores", "-p", "--verbose", *options)
        output += run_snakemake(directory, table, "--report", "report.html", *options)
    assert "token=Xyzzy1" in server.queries
    assert f"Basic {base64.b64encode(b'user:Xyzzy2').decode()}" in server.credentials
    assert "Xyzzy" not in output
    for name in ("log", "metadata"):
        (directory / ".snakemake" / name).chmod(0o755)
    for path in [*list_public_files(directory), served / "rival.nc"]:
        content = path.read_bytes()
        embedded = re.findall(rb"base64,([\w+/]+=*)", content) if path.suffix == ".html" else []
        for text in (content, *(base64.b64decode(part + b"==") for part in embedded)):
            assert b"Xyzzy" not in text and "Xyzzy".encode("utf-32-le") not in text, path
