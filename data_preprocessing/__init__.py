"""Raw files to HDF5 shards: read, clean, tokenize, shape, write."""

from modelzoo.data_preprocessing.options import Options

__all__ = ["Options", "preprocess"]


def preprocess(task: str, input_dir: object, output_dir: object, **options: object) -> dict[str, object]:
    """Do what `modelzoo preprocess` does; the keywords are its flags. Returns the content of `data_params.json`."""
    from modelzoo.data_preprocessing.pipeline import run

    return run(Options(task, str(input_dir), str(output_dir), **options))  # type: ignore[arg-type]
