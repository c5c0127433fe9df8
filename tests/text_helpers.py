"""Input files in the forms that other tools save."""

import importlib
import json
import sys

import pyarrow
import pyarrow.parquet

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def parquet(records, **features):
    """As Hugging Face `datasets` saves it, with the columns' features in the metadata."""
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.Table.from_pylist(records).replace_schema_metadata(metadata)
    pyarrow.parquet.write_table(table, sink := pyarrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def class_label(*names):
    return {"names": names, "_type": "ClassLabel"}


def list_of(feature):
    return {"feature": feature, "_type": "List"}


def tsv(*rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)
