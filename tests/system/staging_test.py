"""Every kind of file is saved whole, beside other writers, and keeps its mode and its link."""

import ast
import concurrent.futures
import os
import signal
import stat
import subprocess
import sys
import threading
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

from anchor_jax import AnchorConfig
from anchor_jax.cache.kv_cache import KVCache
from anchor_jax.models import Calibration, Llama
from anchor_jax.models.calibration import Shape
from anchor_jax.models.weights import saving
from anchor_jax.system import files, plotting, staging, tensors
from tests import support

MODEL = {"weight": np.ones(3)}


def save_cache(path, number):
    keys = np.full((1, 1, 512, 2, 8), number, np.float32)
    KVCache(*map(jax.numpy.asarray, (keys, keys, np.int32([512])))).save(path, MODEL)


def save_plot(path, number):
    plotting.save(plotting.figure(number, 1), path)


WRITERS = {
    "cache": save_cache,
    "plot": save_plot,
    "json": files.write_json,
    "tensors": lambda path, number: tensors.write(path, {"x": np.full(3, number)}, {}),
    "calibration": lambda path, n: Calibration(((n,),), AnchorConfig(), 9, Shape(1, 1)).save(path),
}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def save_often(path, number):
    """Starts when the other process is ready too, and reads the file after each save."""
    with open(f"{path}.gate", "rb" if number == 1 else "wb"):
        seen = []
    for _ in range(40):
        save_cache(path, number)
        seen += np.unique(KVCache.load(path, MODEL).keys).tolist()
    return seen


class FolderTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = support.scratch(self)
        self.path = self.folder / "file.png"
        self.addCleanup(os.umask, os.umask(0o027))


@parameterized.named_parameters(WRITERS.items())
class EveryWriterTest(FolderTest):
    def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(self, write):
        write(self.path, 1)
        self.assertEqual(mode(self.path), 0o640)
        for number, wanted in enumerate((0o600, 0o666, 0o400), 2):
            before = self.path.read_bytes()
            self.path.chmod(wanted)
            os.utime(self.path, (0, 0))
            write(self.path, number)
            self.assertEqual(mode(self.path), wanted)
            self.assertNotEqual(self.path.read_bytes(), before)
            self.assertGreater(self.path.stat().st_mtime, 0)
        self.assertEqual(list(self.folder.iterdir()), [self.path])

    def test_a_link_stays_even_if_it_dangles(self, write):
        target = self.folder / "elsewhere" / "target"
        target.parent.mkdir()
        (self.folder / "middle").symlink_to("elsewhere/target")
        self.path.symlink_to("middle")
        write(self.path, 1)
        before = target.read_bytes()
        target.chmod(0o600)
        write(self.path, 2)
        self.assertEqual((os.readlink(self.path), mode(target)), ("middle", 0o600))
        self.assertNotEqual(target.read_bytes(), before)

    def test_a_full_disk_leaves_the_old_file(self, write):
        write(self.path, 1)
        before = self.path.read_bytes()
        with (
            mock.patch.object(os, "fsync", side_effect=OSError(28, "No space")),
            self.assertRaisesRegex(OSError, "No space: '.*/file.png'"),
        ):
            write(self.path, 2)
        self.assertEqual(self.path.read_bytes(), before)
        self.assertEqual(list(self.folder.iterdir()), [self.path])


class StagingTest(FolderTest):
    def test_two_processes_save_one_cache(self):
        os.mkfifo(gate := f"{self.path}.gate")
        for process in [support.start(save_often, str(self.path), n) for n in (1, 2)]:
            seen, _ = support.finish(process)
            self.assertLen(seen, 40)
            self.assertContainsSubset(seen, (1, 2))
        os.unlink(gate)
        self.assertEqual(list(self.folder.iterdir()), [self.path])

    def test_a_save_in_progress_is_private_and_outlives_another(self):
        with staging.replacing(self.path) as staged:
            staged.write_text("last")
            self.assertEqual(mode(staged.parent), 0o700)
            files.write_atomically(self.path, b"first")
        self.assertEqual(self.path.read_text(), "last")

    def test_the_next_save_removes_what_a_killed_one_left(self):
        code = (
            "import os, pathlib, runpy, sys\n"
            "with runpy.run_path(sys.argv[1])['replacing'](pathlib.Path(sys.argv[2])) as staged:\n"
            "    staged.write_text('My PIN is 4711')\n"
            "    os.kill(os.getpid(), 9)"
        )
        done = subprocess.run([sys.executable, "-c", code, staging.__file__, self.path])
        self.assertEqual(done.returncode, -signal.SIGKILL)
        self.assertLen(list(self.folder.iterdir()), 1)
        self.assertFalse(self.path.exists())
        files.write_json(self.path, 1)
        self.assertEqual(list(self.folder.iterdir()), [self.path])

    def test_the_owner_and_the_group_stay_or_the_group_gains_nothing(self):
        others = set(os.getgroups()) - {os.getegid()}
        if os.geteuid() and not others:
            self.skipTest("needs a second group")
        owner = (os.geteuid() or 1234, min(others, default=1234))
        self.path.touch()
        os.chown(self.path, *owner)
        files.write_json(self.path, 1)
        self.assertEqual((self.path.stat().st_uid, self.path.stat().st_gid), owner)
        self.assertEqual(mode(self.path), 0o640)
        with mock.patch.object(os, "chown", side_effect=PermissionError):
            files.write_json(self.path, 2)
        self.assertEqual(mode(self.path), 0o600)

    def test_a_hard_link_is_a_copy_that_keeps_the_old_file(self):
        files.write_atomically(self.path, b"old")
        (self.folder / "backup").hardlink_to(self.path)
        files.write_atomically(self.path, b"new")
        self.assertEqual((self.folder / "backup").read_bytes(), b"old")

    def test_a_pipe_is_written_to(self):
        os.mkfifo(self.path)
        with open(os.open(self.path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
            files.write_atomically(self.path, b"through")
            self.assertEqual(pipe.read(), b"through")
        self.assertTrue(self.path.is_fifo())

    def test_the_longest_name(self):
        files.write_atomically(self.folder / ("[" * 255), b"x")
        self.assertEqual((self.folder / ("[" * 255)).read_bytes(), b"x")

    def test_an_error_names_the_users_path(self):
        self.path.symlink_to(self.path)
        for path in (self.path, self.folder, self.folder / "absent" / "file"):
            with self.assertRaises(OSError) as caught:
                files.write_json(path, 1)
            self.assertEqual(caught.exception.filename, str(path))
        self.assertTrue(self.path.is_symlink())

    def test_two_checkpoints_do_not_mix_in_one_folder(self):
        models = [Llama.from_pretrained(support.DATA / x) for x in ("llama2", "llama3")]
        both_checked, check = threading.Barrier(2), saving.check_can_save
        waited = set()

        def check_together(*arguments):
            check(*arguments)
            if threading.get_ident() not in waited:
                waited.add(threading.get_ident())
                both_checked.wait(60)

        with (
            mock.patch.object(saving, "check_can_save", check_together),
            concurrent.futures.ThreadPoolExecutor(2) as pool,
        ):
            saves = [pool.submit(model.save_pretrained, self.folder) for model in models]
        errors = [save.exception() for save in saves]
        self.assertCountEqual(map(type, errors), (type(None), FileExistsError))
        self.assertCountEqual(os.listdir(self.folder), ("config.json", "model.safetensors"))
        saved = Llama.from_pretrained(self.folder)
        self.assertEqual(saved.config, models[errors.index(None)].config)

    def test_only_the_writer_saves_plots_and_tensors(self):
        package = support.ROOT / "anchor_jax"
        callers = {
            str(path.relative_to(package))
            for folder, _, names in package.walk(follow_symlinks=True)
            for path in (folder / name for name in names if name.endswith(".py"))
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Attribute) and node.attr in ("savefig", "save_file")
        }
        self.assertEqual(callers, {"system/plotting.py", "system/tensors.py"})


if __name__ == "__main__":
    absltest.main()
