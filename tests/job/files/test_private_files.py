"""What a bundle leaves out, and what it refuses."""

import gzip
import io
import shutil
import zipfile
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization as s
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

import ccwf
from ccwf.job.files.bundle import extract_bundle, files_of, make_bundle, pack, read_files
from ccwf.job.files.folder import choose_files
from ccwf.job.files.left_out import with_notes
from ccwf.job.files.shipping import Shipment
from ccwf.report.html.page import write_report

SAMPLE = Path(__file__).parents[2] / "formats/samples/0.1.0"


def repack(code):
    """The bundle that was unpacked into `code`. What belongs in it was decided when it was first made."""
    paths = (path for path in code.rglob("*") if path.is_file() and path.parent.name != "__pycache__")
    return pack(read_files(code, {path.relative_to(code).as_posix(): path.stat() for path in paths}))


def extras(job, *names):
    """Adds the files, and returns those that travel, beyond the two that every job has."""
    for name in names:
        job.add(name)
    return files_of(make_bundle(job.path).data).keys() - {"job.yaml", "task.py"}


def refusal(job):
    with pytest.raises(ccwf.ConfigError) as caught:
        Shipment.of(job.path, {})
    return str(caught.value)


def test_hidden_files_and_notebooks_stay_behind(job):
    names = (".env", "lib/.netrc", ".aws/credentials", "explore.ipynb", "lib/Old.IPYNB", "a.ipynb.bak", "lib/a.py")
    assert extras(job, *names) == {"lib/a.py"}


def test_backups_logs_and_files_of_environment_variables_stay_behind_unless_they_are_named(job):
    names = ("task.py~", "#task.py#", "rows.csv.bak", "lib/a.py.orig", "nohup.out", "run.log.1", "prod.env")
    trackers = ["events.out.tfevents.1.host", "mlflow.db", "mlflow.db-wal"]
    assert extras(job, *names, *trackers, "net.old/a.py", "log.py") == {"net.old/a.py", "log.py"}
    job.add(".ccwfignore", "!prod.env")
    assert "prod.env" in extras(job)


def test_results_and_reports_stay_behind_under_any_name(job):
    download = shutil.copytree(SAMPLE / "downloads/completed", job.path / "tuesday")
    write_report(ccwf.JobResult.load(download), download).rename(job.path / "page.html")
    shutil.copy(download / "result.json", job.path / "old.json")
    shutil.copytree(download, job.path, dirs_exist_ok=True)  # as if it had been downloaded into the job's folder
    job.add("job-code/task.py", "")
    job.add("report-tables/cox/coefficients.csv", "")
    job.add("own/result.json", '{"format": 1, "answer": 42}')
    assert extras(job, "models/net.py") == {"own/result.json", "models/net.py"}


def test_each_gitignore_within_the_folder_counts_from_its_own_directory(job):
    job.add(".gitignore", "data/\n*.tex\n/top.txt")
    job.add("lib/.gitignore", "/local.py\n!kept.tex")
    (job.path.parent / ".gitignore").write_text("*")
    names = ("data/a", "lib/data/a", "a.tex", "lib/kept.tex", "top.txt", "lib/top.txt", "local.py", "lib/local.py")
    assert extras(job, *names) == {"lib/kept.tex", "lib/top.txt", "local.py"}


@pytest.mark.parametrize(
    ("rules", "let_in"),
    [
        ("!.env", {".env", "lib/.env"}),
        ("!*.ipynb", {"a.ipynb"}),
        ("!data/", {"data/codes.txt", "data/deep/rows.txt"}),
        ("!data/codes.txt", {"data/codes.txt"}),
        ("!data/**/rows.txt", {"data/deep/rows.txt"}),
        ("!.config/a.txt", {".config/a.txt"}),
        ("!.git/HEAD", {".git/HEAD"}),
        ("!lib/", set()),
        ("!.env\n.env", set()),
        ("*\n!*/\n!*.py\n!*.txt\n!job.yaml", set()),
    ],
)
def test_an_inclusion_lets_in_what_it_names_and_no_more(job, rules, let_in):
    job.add(".gitignore", "data/")
    job.add(".ccwfignore", rules)
    hidden = (".env", "lib/.env", "data/.env", ".config/a.txt", ".config/b.txt", ".git/HEAD", ".git/config")
    others = ("a.ipynb", "data/codes.txt", "data/deep/rows.txt", "env/pyvenv.cfg", "env/a.py")
    assert extras(job, *hidden, *others) == let_in


def test_a_link_does_not_bring_in_what_is_left_out(job):
    job.add(".gitignore", "data/")
    (job.path / "settings").symlink_to(job.add(".env"))
    (job.path / "rows").symlink_to(job.add("data/rows.txt").parent)
    assert extras(job) == set()


def test_a_site_repacks_what_was_let_in(job, tmp_path):
    job.add(".ccwfignore", "!.env")
    job.add(".env")
    extract_bundle((made := make_bundle(job.path)).data, tmp_path / "site")
    assert repack(tmp_path / "site") == made


@pytest.mark.parametrize("kit", ["kits/north", "kits/hub", "kits/ca", "west"])
@pytest.mark.parametrize("rules", ["", "!*\n!anything/**", "keys.json\nauthority.json"])
def test_a_kit_is_refused_whatever_it_is_called(job, kit, rules):
    shutil.copytree(SAMPLE / kit, job.path / "anything")
    job.add(".ccwfignore", rules)
    assert "anything: this is a kit" in refusal(job)
    job.add(".ccwfignore", "anything/")
    assert extras(job) == set()


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("kit/keys.json", data)
    return buffer.getvalue()


def key_file(encoding, form, password=None, key=None):
    encryption = s.BestAvailableEncryption(password) if password else s.NoEncryption()
    return (key or ec.generate_private_key(ec.SECP256R1())).private_bytes(encoding, form, encryption)


KEYS = {
    "a kit's": lambda: (SAMPLE / "kits/north/keys.json").read_bytes(),
    "the root's": lambda: (SAMPLE / "kits/ca/authority.json").read_bytes(),
    "zipped": lambda: zipped(KEYS["a kit's"]()),
    "zipped and compressed": lambda: gzip.compress(KEYS["zipped"]()),
    "ssh": lambda: key_file(s.Encoding.PEM, s.PrivateFormat.OpenSSH, key=ed25519.Ed25519PrivateKey.generate()),
    "encrypted": lambda: key_file(s.Encoding.PEM, s.PrivateFormat.TraditionalOpenSSL, b"word"),
    "from Windows": lambda: key_file(s.Encoding.PEM, s.PrivateFormat.PKCS8).replace(b"\n", b"\r\n"),
    "from PowerShell": lambda: KEYS["from Windows"]().decode().encode("utf-16"),
    "in code": lambda: b"KEY = %r" % key_file(s.Encoding.PEM, s.PrivateFormat.PKCS8),
    "binary": lambda: key_file(s.Encoding.DER, s.PrivateFormat.PKCS8),
    "binary EC": lambda: key_file(s.Encoding.DER, s.PrivateFormat.TraditionalOpenSSL),
}


@pytest.mark.parametrize("kind", KEYS)
def test_no_name_link_or_inclusion_lets_a_private_key_in(job, kind):
    job.add(".secret").write_bytes(KEYS[kind]())
    (job.path / "notes.txt").symlink_to(".secret")
    job.add(".ccwfignore", "!notes.txt")
    assert "notes.txt: it holds a private key" in refusal(job)


def test_code_that_speaks_of_keys_and_a_damaged_archive_travel(job):
    job.add("check.py", 'assert text.startswith("-----BEGIN PRIVATE KEY-----"), "not a key"')
    job.add("cut").write_bytes(zipped(b"text")[:-30])
    assert extras(job) == {"check.py", "cut"}


DATA = "a.csv B.CSV a.tsv.gz a.csv.1 a.xlsx a.parquet/part-0 a.db a.sqlite-wal a.nii.gz a.DCM a.png a.zip a.tar.xz"
SECRETS = "credentials.json conf/Secrets.yaml hf_token.txt client_secret_12.json"


@pytest.mark.parametrize("name", [*DATA.split(), "lib/a.safetensors", "a.pt", "a.pkl", "a.npz", *SECRETS.split()])
def test_submit_refuses_data_by_name_unless_it_is_let_in(job, name):
    job.add(name)
    refused, advice = Shipment.of(job.path, {}).refusals()
    assert name in refused
    job.add(".ccwfignore", advice.split("'")[1])
    shipment = Shipment.of(job.path, {})
    assert (shipment.refusals(), name in files_of(shipment.bundle.data)) == ([], True)


def test_submit_knows_a_scan_or_database_without_a_suffix_and_takes_no_picture_for_a_figure(job):
    job.add("IM0001").write_bytes(bytes(128) + b"DICM")
    job.add("store").write_bytes(b"SQLite format 3\0")
    job.add("README.md", "A hard case: ![](chest.png)")
    extras(job, "chest.png", "read.csv.py", "secrets.py", "tokens.txt", "tokenizer.json", "LICENSE")
    refused = [line.split()[2] for line in Shipment.of(job.path, {}).refusals()[:-1]]
    assert refused == ["IM0001:", "chest.png:", "store:"]


@pytest.mark.parametrize(
    ("name", "text", "is_table"),
    [
        ("a.txt", "name\tage\r\nAda\t61\r\n", True),
        ("export", "Ada Example;61;1\n" * 1000, True),
        ("a.json", '\ufeff[\n  {"name": "Ada"}]', True),
        ("a.json", '{"name": "Ada"}\n{"name": "Bo"}', True),
        ("a.json", '{"name":{"0":"Ada","1":"Bo"}}', True),
        ("a.json", '{"layers": [{"width": 8}]}', False),
        ("a.json", '["cat", "dog"]', False),
        ("a.txt", "First, read this.\nThen, run it.", False),
        ("a.txt", "cat\ndog\n", False),
        ("requirements.txt", "numpy>=1,<3\ntorch>=2,<3", False),
    ],
)
def test_submit_tells_rows_in_text_and_json_from_settings_and_prose(job, name, text, is_table):
    job.add(name, text)
    assert bool(Shipment.of(job.path, {}).refusals()) == is_table


def test_of_several_refused_files_submit_suggests_letting_in_a_model_only(job):
    extras(job, "a.csv", "credentials.json")
    assert "'!PATH'" in Shipment.of(job.path, {}).refusals()[-1]
    extras(job, "init.safetensors")
    assert "'!init.safetensors'" in Shipment.of(job.path, {}).refusals()[-1]


def test_the_list_does_not_say_that_a_refused_file_travels(job):
    job.add("a.csv")
    listed = list(Shipment.of(job.path, {}).contents(whole=True))
    assert listed[1:] == ["  job.yaml", "  task.py", "refused by submit (a table):", "  a.csv"]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("model: init.npz", "init.npz"),
        ("model: '{site}.npz'", "north.npz"),
        ("model: nets.small:build", "nets/small.py"),
        ("executor: {module: local}", "local.py"),
        ("executor: {script: local.py}", "local.py"),
        ("executor: {command: python local.py}", "local.py"),
    ],
)
def test_a_job_that_needs_what_is_left_out_is_told_so_and_how_to_let_it_in(job, line, name):
    job.write(line).add(name, "def build(ctx): ...\ndef train(weights, ctx): ...")
    job.add(".gitignore", "*.npz\nnets/\nlocal.py")
    job.load()
    assert f"{name} was left out of the bundle (listed in .gitignore). To send it, add the line '!{name}'" in refusal(
        job
    )
    job.add(".ccwfignore", f"!{name}")
    assert name in Shipment.of(job.path, {}).selection.files


@pytest.mark.parametrize("name", ["app/custom/train.py", "app/config/pipes.conf"])
def test_an_nvflare_job_is_told_which_of_its_files_was_left_out(tmp_path, name):
    folder = shutil.copytree(Path(__file__).parents[2] / "integrations/nvflare/jobs/launcher-2.4", tmp_path / "job")
    (folder / ".gitignore").write_text(name)
    with pytest.raises(ccwf.ConfigError, match=f"{name} was left out of the bundle"):
        Shipment.of(folder, {})


def test_a_gitignore_cannot_hide_the_job_file(job):
    job.add(".gitignore", "*.yaml")
    assert "leaves out job.yaml (listed in .gitignore). Add the line '!job.yaml'" in refusal(job)


@pytest.mark.parametrize(
    ("message", "name"),
    [
        ("FileNotFoundError: [Errno 2] No such file or directory: '.env' (task.py:3)", ".env"),
        ("FileNotFoundError: [Errno 2] No such file or directory: '/w/sites/a/code/data/a b.txt'", "data/a b.txt"),
        ("FileNotFoundError: ./data/rows.txt not found. (task.py:3)", "data/rows.txt"),
        ("ModuleNotFoundError: No module named 'data' (task.py:1)", "data"),
        ("ImportError: cannot import name 'local' from 'lib' (unknown location)", "lib/local.py"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'data/never.txt'", None),
        ("FileNotFoundError: [Errno 2] No such file or directory: '/srv/data/rows.txt'", None),
        ("KeyError: 'data'", None),
    ],
)
def test_an_error_about_a_file_says_whether_it_was_left_out(job, message, name):
    job.add(".gitignore", "data/\nlocal.py")
    extras(job, ".env", "data/a b.txt", "data/rows.txt", "lib/local.py")
    noted = with_notes(message, choose_files(job.path))
    assert f". {name} was left out of the bundle" in noted if name else noted == message


def test_the_list_of_thousands_of_files_fits_a_screen(job):
    job.add(".gitignore", "*.tex")
    extras(job, *(f"{where}{n}.{end}" for n in range(400) for where, end in [("a/b/", "txt"), ("", "py"), ("", "tex")]))
    shipment = Shipment.of(job.path, {})
    assert list(shipment.contents(whole=False))[1:] == [
        *("  *.py (401 files)", "  a/**/*.txt (400 files)", "  job.yaml"),
        *("left out (hidden):", "  .gitignore", "left out (listed in .gitignore):", "  *.tex (400 files)"),
    ]
    assert len(list(shipment.contents(whole=True))) == 3 + 1203
