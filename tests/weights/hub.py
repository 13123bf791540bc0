"""A loopback Hugging Face hub, and variants of the golden model."""

import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml
from safetensors.torch import load_file, save_file

import otter
from otter.config.load import merge_layers
from otter.inference.importing import import_model
from tests.data.server import run_server

ENSEMBLE = {"constants": {"validation": {"mc_dropout": True, "num_ensemble_members": 10}}}


def compute_sha(content):
    return hashlib.sha1(content).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """Serve the directories `org/name` under the root. A repository's commit is a digest of its content."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        org, name, action, _, *rest = [*path.removeprefix("/api/models").split("/")[1:], "", "", "", ""]
        directory = self.server.root / org / name
        if not (name and directory.is_dir()):
            return self.send_content(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        files = {
            str(f.relative_to(directory)): f.read_bytes() for f in sorted(directory.rglob("*")) if f.is_file()
        }
        commit = compute_sha(b"".join(files.values()))
        if action == "resolve":
            content = files["/".join(filter(None, rest))]
            return self.send_content(
                200, content, {"ETag": f'"{compute_sha(content)}"', "X-Repo-Commit": commit}
            )
        tree = [{"type": "file", "path": f, "size": len(c), "oid": compute_sha(c)} for f, c in files.items()]
        metadata = {"id": f"{org}/{name}", "sha": commit, "siblings": [{"rfilename": f} for f in files]}
        return self.send_content(200, json.dumps(tree if action == "tree" else metadata).encode(), {})

    do_HEAD = do_GET

    def send_content(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *_):
        pass


def serve_hub(root):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.requests = root, []
    return run_server(server)


class Golden:
    def __init__(self, shared):
        self.directory = shared / "golden/authors_model"
        self.statistics = shared / "golden/authors_statistics"
        self.hub, self.input = self.directory / "hub", self.directory / "input.nc"

    def write_variant(self, directory, config=None, tensors=lambda _: None, reference=True):
        """Write a copy to `directory`. `tensors` edits the dict of tensors, keyed without the prefix."""
        directory.mkdir(parents=True)
        values = merge_layers(yaml.safe_load((self.hub / "config.yaml").read_text()), config or {})
        (directory / "config.yaml").write_text(yaml.safe_dump(values))
        weights = {n.partition(".")[2]: x for n, x in load_file(self.hub / "model.safetensors").items()}
        tensors(weights)
        save_file(
            {f"backbone_network.{n}": x.contiguous() for n, x in weights.items()},
            directory / "model.safetensors",
        )
        if reference:
            shutil.copytree(self.hub / "reference_forecast.zarr", directory / "reference_forecast.zarr")
        return directory

    def import_model(self, source, out):
        return import_model(str(source), out, str(self.input), self.statistics)

    def write_ensemble(self, directory, run_directory, config=None, members=10, seed=1):
        """Write an ensemble model. Upstream gave no ensemble forecast, so otter's is the reference."""
        self.write_variant(directory, merge_layers(ENSEMBLE, config or {}), reference=False)
        self.import_model(directory, run_directory)
        options = {"members": members, "seed": seed, "levels": [500, 700, 850]}
        forecast = otter.forecast(run_directory, self.input, "24h", variables="z t u v t2m msl", **options)
        forecast = forecast.isel(prediction_timedelta=[-1]).drop_vars(["valid_time", "land_sea_mask"])
        forecast.drop_attrs(deep=False).to_zarr(directory / "reference_forecast.zarr", zarr_format=2)
        return directory


def override_network(**options):
    return {"model": {"backbone_network": options}}
