import pytest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_an_editor_saved_it(job, encoding, newline):
    path = job.write("params:\n  city: Zürich\n  text: |\n    a\n    b").path / "job.yaml"
    path.write_bytes(path.read_text().replace("\n", newline).encode(encoding))
    assert job.load().params == {"city": "Zürich", "text": "a\nb\n"}


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le"])
def test_an_encoding_that_would_have_to_be_guessed_is_refused(job, encoding):
    (job.path / "job.yaml").write_bytes("name: Zürich".encode(encoding))
    assert "Save the file as UTF-8" in job.fault()


def test_anchors_and_merges_work_and_own_keys_win(job):
    spec = job.write("""
        params:
          a: &a {x: 1, y: 1}
          b: &b {x: 2, z: 2}
          c: {y: 3, <<: [*a, *b]}
          d: *a
    """).load("d.x=9")
    assert spec.params["c"] == {"x": 1, "y": 3, "z": 2}
    assert (spec.params["a"]["x"], spec.params["d"]["x"]) == (1, 9)


def test_document_markers_around_one_document_are_harmless(job):
    path = job.write("---\nseed: 3").path / "job.yaml"
    path.write_text(path.read_text() + "---\n")
    assert job.load().seed == 3


def bomb(levels, seed="x"):
    lines = [f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, levels + 1)]
    return "\n".join(["params:", f"  a0: &a0 {seed}", *lines])


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("params:\n  lr: 1\n  lr: 2", 3, "'lr' is given twice, first on line 2"),
        ("params:\n\tlr: 1", 2, "tab"),
        ("name:\xa0demo\nseed: 1", 1, "looks like a space"),
        ("seed: 1\n---\nseed: 2", 3, "second document"),
        ("params: !!python/object/apply:os.getcwd []", 1, "the tag '!!python/object/apply:os.getcwd'"),
        ("params: !include other.yaml", 1, "the tag '!include'"),
        ("params: &p {again: *p}", 1, "contains itself"),
        ("params: &p {<<: *p}", 1, "contains itself"),
        ("params: {<<: 3}", 1, "merges mappings only"),
        ("params: *nowhere", 1, "undefined alias"),
        ("params: {[a]: 1}", 1, "a key must be a name"),
        ("params: {lr:0.1}", 1, "'lr:0.1' is in braces, with no value"),
        ("params: {lr: 0,1}", 1, "'1' is in braces, with no value"),
        ("params:\n  path: {site}", 2, "quote"),
        ("workflows:\n  - use: cross_site_eval\n    evaluatees: @none", 3, 'needs quotes: "@none"'),
        ("seed: 1\nmodel: {data}/init.npz", 2, 'needs quotes: "{data}/init.npz"'),
        ("params: {path: {site}/x}", 1, "needs quotes"),
        ("sites: [a, b\nseed: 1", 2, "on line 1"),
        ("seed: 1\nname: \x1b[2J", 2, r"'\x1b'"),
        (r'name: "\UFFFFFFFF"', 1, "out of range"),
        pytest.param("params: " + "[" * 40 + "]" * 40, 1, "nested", id="deep"),
        pytest.param("params:\n" + "- " * 2000, 1, "nested", id="deeper than the stack"),
    ],
)
def test_bad_yaml_is_explained_at_its_line(job, text, line, words):
    fault = job.write(text).fault()
    assert fault.startswith(f"job.yaml:{line}: ")
    assert words in fault


@pytest.mark.parametrize("text", [bomb(12), bomb(4, "x" * 10_000)], ids=["many values", "long text"])
def test_aliases_cannot_blow_a_file_up(job, text):
    assert "more than 200,000 values" in job.write(text).fault()


def test_a_huge_file_is_refused(job):
    assert "larger than 1 MiB" in job.write("#" * 2**20).fault()


@pytest.mark.parametrize("text", ["", "# nothing", "- a", "words"])
def test_the_file_must_hold_a_mapping(job, text):
    job.add("job.yaml", text)
    assert "expected a mapping" in job.fault()


def test_text_from_the_file_cannot_drive_a_terminal(job):
    job.write(r"""
        "\e[2J": 1
        model: "\e[2J\n:x"
        workflows: [{use: swarm, name: "\e]0;\a\u202e", x: 1}]
    """)
    assert all(fault.isprintable() for fault in job.faults("\x1b[2J=1"))
