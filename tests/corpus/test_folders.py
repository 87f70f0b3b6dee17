"""A folder gives each of its rows once, and nothing else."""

import gzip

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tests.cli.running import failure, json_rows
from tests.corpus.test_formats import CLEAN, parquet


@pytest.fixture
def texts(cli):
    def texts(*files):
        result = cli("score", "--format", "jsonl", *(f"--file={file}" for file in files))
        assert result.exit_code == 0, result.stderr
        return [row.get("text") for row in json_rows(result.stdout)]

    return texts


@pytest.fixture
def folder(tmp_path):
    def folder(files):
        for name, content in files.items():
            (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "in"

    return folder


def test_a_saved_dataset_gives_the_rows_that_the_library_loads(texts, cli, tmp_path):
    rows, path = [f"row {number}" for number in range(600)], tmp_path / "in"
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["a", "b"]))
    train = datasets.Dataset.from_dict({"text": rows, "label": [1] * 600}, features)
    splits = datasets.DatasetDict(train=train, test=train.select([7]))
    datasets.DatasetDict(old=train).save_to_disk(path)
    splits.save_to_disk(path, num_shards={"train": 3, "test": 1})
    splits.save_to_disk(path, num_shards={"train": 2, "test": 1})  # which leaves the earlier files there
    datasets.load_from_disk(path)["train"].map(lambda row: {"text": "changed"})
    assert list(path.glob("train/cache-*.arrow"))
    assert texts(path / "train") == list(datasets.load_from_disk(path)["train"]["text"]) == rows
    assert texts(path) == texts(path / "*") == texts(path / "*/data-*.arrow") == ["row 7", *rows]
    assert texts(path / "test/*") == ["row 7"]
    cli("score", "-f", path / "train", "-o", tmp_path / "out.parquet")
    scored = datasets.Dataset.from_parquet(str(tmp_path / "out.parquet"), cache_dir=tmp_path / "cache")
    assert (scored.features["label"], len(scored)) == (features["label"], 600)


CARD = """---
configs:
- config_name: en
  {default}
  data_files:
  - split: train
    path: en/train-*
- config_name: all
  data_files: ["*/train-*"]
---
# A dataset
"""


def test_a_published_dataset_gives_the_files_of_its_default_configuration(texts, cli, folder):
    files = {f"{name}/train-00000-of-00001.parquet": parquet(text=[name]) for name in ("en", "fr")}
    files |= {"dataset_infos.json": '{"en": {}}', "stats.json": '{"rows": "2"}', "requirements.txt": "x"}
    path = folder(files | {"README.md": CARD.format(default="default: true")})
    assert texts(path) == ["en"]
    folder({"README.md": CARD.format(default="")})
    assert "has several configurations: 'en', 'all'" in failure(cli("score", "-f", path))
    assert texts(path / "fr") == ["fr"]
    folder({"README.md": CARD.format(default="default: true").replace("en/", "de/")})
    assert "lists 'de/train-*', which no file matches" in failure(cli("score", "-f", path))
    folder({"README.md": "---\nconfigs:\n  data_files: [\n---"})
    assert "does not say which files" in failure(cli("score", "-f", path))


@pytest.mark.parametrize("front", ["license: mit", "configs:\n- config_name: default\n  data_dir: data"])
def test_a_card_that_lists_no_files_gives_those_that_the_library_takes(texts, folder, tmp_path, front):
    files = {"data/train-00000-of-00001.parquet": parquet(text=["a"]), "raw/all.csv": "text\nb"}
    path = folder(
        files | {"data/.old/train.parquet": parquet(text=["c"]), "README.md": f"---\n{front}\n---\n"}
    )
    loaded = datasets.load_dataset(str(path), cache_dir=tmp_path / "cache")
    assert texts(path) == list(loaded["train"]["text"]) == ["a"]


def test_a_glob_of_everything_leaves_out_the_readme(texts, folder):
    assert texts(folder({"a.txt": "One", "README.txt": "About", "LICENSE": "MIT"}) / "*") == ["One"]


def test_arrows_own_file_format_is_read_and_a_damaged_one_refused(texts, cli, save, tmp_path):
    pyarrow.feather.write_feather(pa.table({"text": ["a", "b"]}), path := tmp_path / "a.feather")
    assert texts(path) == ["a", "b"]
    assert "cannot be read as Arrow" in failure(cli("score", "-f", save("b.arrow", path.read_bytes()[:-20])))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv.gz", gzip.compress(CLEAN.encode()), "may hold the same rows"),
        ("a.parquet", parquet(text=["One café", "Two"]), "may hold the same rows"),
        ("backup/a copy.csv", CLEAN, "may hold the same rows"),
        ("info.json", '{"version": "1.0"}', "has only the column 'version'"),
        ("checksums.txt", "0123abcd  a.csv", "checksums.txt, which may not be data"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_copy_or_a_stray_file_stops_the_run_unless_it_is_named(texts, cli, folder, name, content, words):
    path = folder({"a.csv": CLEAN, name: content})
    assert words in failure(cli("score", "-f", path))
    assert texts(path / "a.csv", path / name)[:2] == ["One café", "Two"]


def test_an_earlier_runs_output_is_not_read_beside_its_input(texts, cli, folder):
    path = folder({"a.csv": CLEAN})
    cli("score", "-f", path, "-o", path / "first.csv")
    assert "first.csv looks like the output" in failure(cli("score", "-f", path, "-o", path / "second.csv"))
    (path / "a.csv").unlink()
    cli("generate", "Three", "-o", path / "second.jsonl")
    assert texts(path) == ["One café", "Two", "Three"]


def test_sparks_timestamps_keep_their_year(cli, tmp_path):
    times = pa.array(["9999-12-31T00:00:00", "1605-11-05T01:02:03.000004"]).cast(pa.timestamp("us"))
    table = pa.table({"text": ["a", "b"], "until": times})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    cli("score", "-f", tmp_path / "a.parquet", "-o", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["until"].to_pylist() == times.to_pylist()
