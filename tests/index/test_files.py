import os
import queue
import shutil
import sys
import threading

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crux_local.project.index import ProjectIndex, javascript, reading, walk


def server(id):
    return f'import {{ mcp }} from "@use-crux/mcp"; export const s = mcp({{ id: "{id}" }});'


def ids(snapshot):
    return sorted(each.id for each in snapshot.servers)


def test_what_git_ignores_is_left_out_with_dependencies(indexed):
    skipped = ["dist/a.js", "a.gen.ts", "app/local.ts", "node_modules/x/a.js", "env/lib/a.js", ".next/a.js"]
    skipped += ["app/old.log/a.ts"]
    kept = ["local.ts", "app/dist/a.js", "app/keep.gen.ts", "app/deep/local.ts", "a.log.ts"]
    files = {name: server(name) for name in skipped + kept}
    files |= {
        ".gitignore": b"\xef\xbb\xbf/dist/\r\n\r\n!\r\n[z-a]\r\n*.gen.ts\r\n*.log\r\n",
        "app/.gitignore": "/local.ts\n!keep.gen.ts",
        "env/pyvenv.cfg": "",
    }
    assert ids(indexed(files)) == sorted(kept)


def test_the_repositorys_rules_apply_to_a_root_inside_it(tmp_path, write):
    write({".git/HEAD": "", ".gitignore": "dist", "app/dist/a.js": server("built"), "app/a.ts": server("a")})
    index = ProjectIndex(tmp_path / "app")
    index.refresh()
    assert ids(index.snapshot) == ["a"]


def test_odd_files_are_survived(indexed, tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "self.ts").symlink_to("self.ts")
    os.mkfifo(tmp_path / "pipe.ts")
    snapshot = indexed(
        {
            "a.ts": server("a"),
            "binary.js": b"@use-crux/\xff\xfe\x00" * 100,
            "deep.js": server("deep") + "mcp({ id: " + "[" * 5000 + "]" * 5000 + "})",
            "deep.py": "from crux_local.runtime import prompt\nx = " + "1+" * 50_000 + "1",
            "huge.js": server("huge") + " " * walk.LARGEST_FILE,
        }
    )
    assert ids(snapshot) == ["a"]
    assert [each.file for each in snapshot.skipped] == ["binary.js", "deep.js", "deep.py", "huge.js"]


def test_text_that_utf_8_cannot_hold_does_not_reach_the_catalog(indexed):
    source = r"from crux_local.runtime import *; mcp_source(id='\ud800', allow=['\udc00'])"
    files = {"a.py": source, "b.ts": r"mcp({ id: '\ud800', tools: { allow: ['\udc00'] } })"}
    if sys.platform == "linux":
        files[os.fsdecode(b"caf\xe9.ts")] = server("latin-1")
    snapshot = indexed(files)
    assert msgspec.json.encode(snapshot)
    assert [server.dynamic for server in snapshot.servers] == [("id", "transport", "allow")] * 2


def test_a_limit_cuts_off_the_deepest_and_says_so(indexed, monkeypatch):
    monkeypatch.setattr(walk, "MOST_ENTRIES", 20)
    snapshot = indexed({"a.ts": server("a"), "x/y/b.ts": server("b")} | {f"x/{n}.txt": "" for n in range(30)})
    assert (ids(snapshot), snapshot.limit) == (["a"], "stopped after looking at 20 files and folders")


def test_refresh_parses_only_what_changed(tmp_path, write, monkeypatch):
    write(
        {
            "a.ts": server("a"),
            "b.ts": 'import { mcp } from "@use-crux/mcp"; import { id } from "./id"; mcp({ id })',
            "id.ts": "export const id = 'b'",
            "other.ts": "export const unrelated = 1",
        }
    )
    parsed, read = [], javascript.read
    monkeypatch.setattr(javascript, "read", lambda file, *a, **k: parsed.append(file) or read(file, *a, **k))
    index = ProjectIndex(tmp_path)
    assert index.refresh()
    assert not index.refresh()
    write({"other.ts": "export const unrelated = 22"})
    assert not index.refresh()
    write({"id.ts": "export const id = 'renamed'"})
    (tmp_path / "a.ts").unlink()
    assert index.refresh()
    assert (ids(index.snapshot), parsed) == (["renamed"], ["a.ts", "b.ts", "id.ts", "id.ts"])


def test_watching_follows_edits_and_new_folders(tmp_path, write):
    write({"a.ts": server("a")})
    index, stop, seen = ProjectIndex(tmp_path), threading.Event(), queue.Queue()
    thread = threading.Thread(target=index.watch, args=(stop, lambda: seen.put(ids(index.snapshot))))
    thread.start()

    def wait_for(expected):
        while seen.get(timeout=30) != expected:
            pass

    try:
        wait_for(["a"])
        write({"new/deep/b.ts": server("b")})
        wait_for(["a", "b"])
        write({"new/deep/b.ts": server("bb")})
        wait_for(["a", "bb"])
        shutil.rmtree(tmp_path / "new")
        write({"new/deep/b.ts": server("again")})
        wait_for(["a", "again"])
        write({"new/deep/b.ts": server("edited")})
        wait_for(["a", "edited"])
        write({".gitignore": "new"})
        wait_for(["a"])
    finally:
        stop.set()
        thread.join(30)
    assert not thread.is_alive()


SAMPLES = {
    "a.ts": """import d, { mcp as m, stdio, prompt, context } from "@use-crux/mcp"; import * as n from "./a";
        export * from "./a"; export { x as y } from "./a"; export * as z from "./a"; const { p: q, r } = n;
        export const s = m<T>({ id: `a${r}`, ...q, [k]: <T>1,
            transport: stdio({ command: "a", env: { K: "hunter2" } }) });
        export default function f({ a = 1 }, ...b) { return prompt({ use: [s, a ? n.s : context({})] }) }
        module.exports = { s };""",
    "a.py": """from crux_local.runtime import *\nfrom . import a as b\nclass C:\n  x = [1]\n  def f(self, *a):
    global s\n    return prompt(id=f"a{x}", use=[*a, s, b.s if a else None], **{"k": 1})
s = mcp_source(id="a" + "b", transport=stdio(command="a", env={"K": "hunter2"}))""",
}


@settings(max_examples=300)
@given(st.sampled_from(sorted(SAMPLES)), st.lists(st.tuples(st.integers(0, 450), st.integers(1, 6)), max_size=3))
def test_half_typed_source_never_stops_the_index_or_leaks(tmp_path_factory, name, cuts):
    source, root = SAMPLES[name], tmp_path_factory.mktemp("cut")
    for start, length in cuts:
        source = source[:start] + source[start + length :]
    (root / name).write_text(source)
    index = ProjectIndex(root)
    index.refresh()
    assert "hunter" not in repr(index.snapshot)
    assert cuts or (index.snapshot.servers and index.snapshot.prompts)


def use_two_processes(monkeypatch):
    monkeypatch.setattr(reading, "_LEAST_BYTES_PER_PROCESS", 1)
    monkeypatch.setattr(reading, "_count_cores", lambda: 2)


def test_other_processes_read_the_same_and_run_none_of_the_project(tmp_path, indexed, monkeypatch):
    shadows_a_module = "open('was_run', 'w')"
    files = SAMPLES | {"broken.py": "mcp_source(", "pickle.py": shadows_a_module}
    expected = indexed(files)
    assert expected.servers and expected.prompts and expected.skipped

    use_two_processes(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reading, "_read_here", lambda *_: pytest.fail("the files were read in this process"))
    assert indexed(files) == expected
    assert not (tmp_path / "was_run").exists()


@pytest.mark.parametrize("executable", ["no-such-python", "false"])
def test_files_are_read_here_if_another_process_fails(indexed, monkeypatch, executable):
    expected = indexed(SAMPLES)
    use_two_processes(monkeypatch)
    monkeypatch.setattr(sys, "executable", executable)
    assert indexed(SAMPLES) == expected
