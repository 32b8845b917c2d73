import pytest
from support import decode_documents, prepare_sources


@pytest.fixture
def read_records(tmp_path):
    """Prepare one file and return its records. `counts` has the latest record counts."""

    def read_records(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        corpus = prepare_sources(tmp_path, {"s": {"files": str(tmp_path / name), **settings}})
        read_records.counts = corpus.counts[0]
        texts = [decode_documents(corpus, part.name) for part in corpus.parts["train"]]
        return texts[0] if len(texts) == 1 else list(zip(*texts, strict=True))

    return read_records


@pytest.fixture
def write_records(tmp_path):
    def write_records(name, records):
        lines = (record if isinstance(record, str) else "\t".join(record) for record in records)
        (tmp_path / name).write_bytes("".join(f"{line}\n" for line in lines).encode())
        return str(tmp_path / name)

    return write_records
