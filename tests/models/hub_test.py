"""Loading by name, through the real client, from a hub that the test serves itself."""

import functools
import hashlib
import http.server
import json
import os
import threading
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import safetensors.numpy
from absl.testing import absltest, parameterized
from huggingface_hub import constants

from anchor_jax.models import Llama, Tokenizer, hub
from anchor_jax.models.hub import Source
from anchor_jax.models.runtime.llama import weights_of
from anchor_jax.system import cluster
from tests import support

NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40


@functools.cache
def tiny_weights():
    return jax.device_get(weights_of(Llama.from_pretrained(support.tiny_folder(), "float32")))


def checkpoint(sign, template=support.TEMPLATE):
    """The tiny one's files, in two shards, with the weights times `sign`."""
    found = {x.name: x.read_bytes() for x in Path(support.tiny_folder()).iterdir()}
    stored = safetensors.numpy.load(found.pop("model.safetensors"))
    places = {name: f"{n % 2}.safetensors" for n, name in enumerate(sorted(stored))}
    for shard in set(places.values()):
        part = {name: sign * x for name, x in stored.items() if places[name] == shard}
        found[shard] = safetensors.numpy.save(part)
    found["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    settings = {"chat_template": template, "eos_token": "<|end|>"}
    return found | {"tokenizer_config.json": json.dumps(settings).encode()}


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {OLD: checkpoint(1), NEW: checkpoint(-1, "<|end|>{{ messages[0].content }}")}
        self.branches = {"main": OLD, "v1": OLD}
        self.requests = []
        self.push_after = None  # A file whose download moves `main`.
        self.failure = None  # A status, "hang up" or "stall".
        self.is_mirror = False  # Its 404 does not say what is missing.
        self.has_ended = threading.Event()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        if server.failure == "stall":
            server.has_ended.wait()
        if server.failure in ("stall", "hang up"):
            return
        if server.failure or not self.path.startswith(f"/{NAME}/resolve/"):
            return self.answer(server.failure or 404, {})
        revision, file = self.path.split("/")[-2:]
        commit = server.branches.get(revision, revision)
        if commit not in server.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if (data := server.commits[commit].get(file)) is None:
            named = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            return self.answer(404, {} if server.is_mirror else named)
        if file == server.push_after and self.command == "GET":
            server.branches["main"] = NEW
        self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}, data)

    do_HEAD = do_GET

    def answer(self, status, headers, data=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


class HubTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.hub, self.cache = Hub(), support.scratch(self)
        threading.Thread(target=self.hub.serve_forever, args=(0.01,), daemon=True).start()
        self.addCleanup(self.hub.server_close)
        self.addCleanup(self.hub.shutdown)
        self.addCleanup(self.hub.has_ended.set)
        address = f"http://127.0.0.1:{self.hub.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        self.enter_context(mock.patch.multiple(constants, **settings))
        self.enter_context(mock.patch.dict(os.environ, XDG_CACHE_HOME=str(support.scratch(self))))
        self.enter_context(mock.patch.dict(hub._in_use, clear=True))

    def restart(self, failure=None):
        """As a new process would find things."""
        hub._in_use.clear()
        self.hub.failure, self.hub.requests = failure, []

    def assert_loads(self, sign, **options):
        got = jax.device_get(weights_of(Llama.from_pretrained(NAME, "float32", **options)))
        np.testing.assert_equal(got, {name: sign * x for name, x in tiny_weights().items()})

    def first_token(self, **options):
        """256 under the old commit's template, and 257 under the new one's."""
        return Tokenizer.from_pretrained(NAME, **options).encode_prompt("a")[0]

    @parameterized.parameters("config.json", "0.safetensors")
    def test_a_push_during_a_load_reaches_neither_weights_nor_tokenizer(self, file):
        self.hub.push_after = file
        self.assert_loads(1)
        self.assertEqual((self.hub.branches["main"], self.first_token()), (NEW, 256))
        self.assertEqual(self.first_token(), 257)  # A reload asks again.
        self.assert_loads(-1)
        self.hub.branches["main"] = OLD
        self.assert_loads(1)
        self.assert_loads(1, revision="v1")
        self.assert_loads(1, revision=OLD)

    def test_a_part_that_is_loaded_again_asks_again(self):
        def commit(part):
            return Source.of(NAME, None, part).require("config.json").parent.name

        self.assertEqual(commit("tokenizer"), OLD)
        self.hub.branches["main"] = NEW
        parts = (None, "weights", None, "weights", "tokenizer", None)
        self.assertEqual(list(map(commit, parts)), [OLD] * 3 + [NEW] * 3)

    @parameterized.parameters((503, False), (429, True), ("hang up", False), ("stall", True))
    def test_a_cached_model_loads_at_once_in_an_outage(self, failure, is_mirror):
        self.hub.is_mirror = is_mirror
        self.assert_loads(1)
        self.restart(failure)
        with (
            mock.patch.object(constants, "HF_HUB_ETAG_TIMEOUT", 0.2 if failure == "stall" else 10),
            mock.patch.object(time, "sleep", side_effect=AssertionError("it waits to retry")),
        ):
            self.assert_loads(1)
            self.assertEqual(self.first_token(), 256)
        self.assertLen(self.hub.requests, 1)

    def test_offline_mode_asks_nothing(self):
        self.assert_loads(1, revision="v1")
        self.restart()
        with mock.patch.object(constants, "HF_HUB_OFFLINE", True):
            self.assert_loads(1, revision="v1")
            with self.assertRaisesRegex(OSError, "config.json could not be fetched"):
                Llama.from_pretrained(NAME)
        self.assertEmpty(self.hub.requests)

    @parameterized.parameters(False, True)
    def test_a_repository_with_a_tokenizer_alone(self, is_mirror):
        self.hub.is_mirror = is_mirror
        del self.hub.commits[OLD]["config.json"]
        for failure in (None, None, 503):
            self.restart(failure)
            self.assertEqual(self.first_token(), 256)

    def test_settings_out_of_reach_are_not_taken_for_absent(self):
        self.assert_loads(1)
        repository = self.cache / "models--some--model"
        (repository / ".no_exist" / OLD / "generation_config.json").unlink()
        self.restart(503)
        with self.assertRaisesRegex(OSError, f"generation_config.json is neither cached.*{OLD}"):
            Llama.from_pretrained(NAME)
        listed = [mock.Mock(path=file) for file in self.hub.commits[OLD]]
        with mock.patch("huggingface_hub.get_cached_repo_tree", return_value=listed):
            self.assert_loads(1)

    def test_a_template_out_of_reach_is_an_error(self):
        self.hub.commits[OLD]["tokenizer_config.json"] = b"{}"
        for file in ("tokenizer.json", "tokenizer_config.json"):
            Source.of(NAME).require(file)
        self.restart(503)
        tokenizer = Tokenizer.from_pretrained(NAME)
        with self.assertRaisesRegex(OSError, "chat_template.jinja is neither cached nor in reach"):
            tokenizer.encode_prompt("a")
        self.assertLen(tokenizer.encode_prompt("a", raw=True), 1)

    def test_a_commit_that_is_half_cached_names_the_one_before(self):
        self.assert_loads(1)
        self.hub.branches["main"] = NEW
        self.restart()
        for file in ("generation_config.json", "tokenizer_config.json"):
            Source.of(NAME).find(file)
        self.restart(503)
        with self.assertRaisesRegex(OSError, f"safetensors is neither cached.*cached too: {OLD}"):
            Llama.from_pretrained(NAME)
        self.assert_loads(1, revision=OLD)

    def test_a_failure_is_not_taken_for_an_absence(self):
        source = Source.of(NAME)
        source.require("config.json")
        self.hub.failure = 403
        with self.assertRaisesRegex(OSError, "chat_template.jinja could not be fetched"):
            source.find("chat_template.jinja")

    def test_what_the_hub_lacks_is_refused(self):
        self.assert_loads(1, revision="v1")
        del self.hub.branches["v1"]
        self.restart()
        for name, revision in ((NAME, "v1"), (NAME, "v2"), ("other/model", None)):
            with self.assertRaisesRegex(OSError, "could not be fetched.*Check the name"):
                Llama.from_pretrained(name, revision=revision)

    def test_processes_must_agree_on_the_commit(self):
        def gather(digest):
            return np.stack([digest, np.frombuffer(hashlib.sha256(NEW.encode()).digest(), "u1")])

        with (
            mock.patch.object(cluster, "_joined", True),
            mock.patch.object(cluster.multihost_utils, "process_allgather", gather),
        ):
            with self.assertRaisesRegex(ValueError, "commit of some/model is not the same"):
                Source.of(NAME).find("config.json")
            self.hub.branches["main"] = NEW
            self.assertEqual(Source.of(NAME).find("config.json").parent.name, NEW)


if __name__ == "__main__":
    absltest.main()
