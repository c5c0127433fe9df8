"""Tokenizers as transformers saves them, and repositories as a hub or its mirror serves them."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import transformers as hf
from helpers import python
from tokenizers import Tokenizer as Backend
from tokenizers import pre_tokenizers
from twins import VOCABULARY, edit_json, save_twin

from modelzoo.common.data.tokenizer import load_tokenizer
from modelzoo.errors import InputError

PIECES = [*VOCABULARY, "Mira", "caf\u00e9", "cafe", "Caf\u00e9", "Cafe", "\u4e2d", "\u6587", "##\u6587"]
TEXT = "Mira visits Caf\u00e9 \u4e2d\u6587 the newword Hot"


@pytest.mark.parametrize("form", ["vocab.txt", "tokenizer.json"])
@pytest.mark.parametrize(
    "settings, added",
    [
        ({"do_lower_case": True}, None),
        ({"do_lower_case": False}, None),
        ({"do_lower_case": True, "strip_accents": False}, None),
        ({"do_lower_case": False, "strip_accents": True}, None),
        ({"do_lower_case": False, "tokenize_chinese_chars": False}, None),
        ({"do_lower_case": True}, {"newword": len(PIECES)}),
        (
            {
                "do_lower_case": True,
                "added_tokens_decoder": {str(len(PIECES)): {"content": "newword", "special": False}},
            },
            None,
        ),
        ({"do_lower_case": True, "additional_special_tokens": ["newword"]}, None),
    ],
)
def test_a_word_piece_folder_gives_transformers_ids(form, settings, added):
    Path("folder").mkdir()
    Path("folder/vocab.txt").write_text("\n".join(PIECES))
    if form == "tokenizer.json":  # saved with other settings, which the config overrides
        hf.BertTokenizer({piece: index for index, piece in enumerate(PIECES)}).backend_tokenizer.save(
            "folder/tokenizer.json"
        )
    edit_json("folder/tokenizer_config.json", tokenizer_class="BertTokenizer", **settings)
    if added:
        edit_json("folder/added_tokens.json", **added)
    expected = hf.AutoTokenizer.from_pretrained("folder")(TEXT, add_special_tokens=False).input_ids
    for source in ("folder", f"folder/{form}"):
        assert load_tokenizer(source, parse_special=True).encode(TEXT) == expected


@pytest.mark.parametrize("add_prefix_space", [False, True])
def test_robertas_two_files_give_transformers_ids_and_pairs(add_prefix_space):
    Path("folder").mkdir()
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "\u0120h", "<mask>"]
    edit_json("folder/vocab.json", **{token: index for index, token in enumerate(tokens)})
    Path("folder/merges.txt").write_text("#version: 0.2\n\u0120 h\n")
    edit_json("folder/tokenizer_config.json", tokenizer_class="RobertaTokenizer", add_prefix_space=add_prefix_space)
    ours = Backend.from_str(load_tokenizer("folder").definition)
    assert ours.encode("hot hat", "hi").ids == hf.AutoTokenizer.from_pretrained("folder")("hot hat", "hi").input_ids


@pytest.mark.parametrize(
    "name, content, words",
    [
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer"),
        ("added_tokens.json", {"newword": 3}, "do not belong together"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"40": "x"}}, "not as transformers writes"),
    ],
)
def test_tokenizer_settings_that_cannot_be_honoured_are_refused(name, content, words):
    save_twin("Model")
    edit_json(f"twin/{name}", **content)
    with pytest.raises(InputError, match=words):
        load_tokenizer("twin")


class Mirror(BaseHTTPRequestHandler):
    """Serves the folder `OWNER/NAME/REVISION`, and answers a missing file with a plain 404."""

    def do_GET(self):
        owner, name, _, revision, file = self.path.strip("/").split("/", 4)
        path = self.server.root / owner / name / revision / file
        body = path.read_bytes() if path.is_file() else b""
        self.send_response(401 if name == "gated" else 200 if body else 404)
        if name == "gated":
            self.send_header("X-Error-Code", "GatedRepo")
        if body:
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", hashlib.sha1(revision.encode()).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


OPEN_EACH = """
import json, sys
from modelzoo.common.checkpoints.foreign import open_foreign
from modelzoo.errors import InputError
def describe(name):
    try:
        found = open_foreign(name)
        return [found.architecture, len(found.shapes), "tokenizer.json" in found.assets]
    except InputError as error:
        return str(error)
print(json.dumps(list(map(describe, sys.argv[1:]))))
"""


def test_a_mirror_revisions_a_gate_and_then_no_connection(tmp_path):
    root = tmp_path / "served"
    weights = len(save_twin("Model", root / "someone/parts/main").state_dict())
    (root / "someone/parts/main/model.safetensors").unlink()
    save_twin("Model").save_pretrained(root / "someone/parts/main", max_shard_size="5KB")
    tagger = save_twin("ForTokenClassification", root / "someone/parts/v2")
    (root / "someone/parts/v2/model.safetensors").unlink()
    torch.save(tagger.state_dict(), root / "someone/parts/v2/pytorch_model.bin")
    whole = [["BertModel", weights, True], ["BertForTokenClassification", len(tagger.state_dict()), True]]

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.root = root
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        variables |= {
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        names = ["someone/parts", "someone/parts@v2", "someone/gated", "someone/absent"]
        *found, gated, absent = json.loads(python("-c", OPEN_EACH, *names, env=variables).splitlines()[0])
        server.shutdown()
    assert found == whole
    assert "gated" in gated and "log in" in gated
    assert "has no config.json under that name" in absent

    *found, gated, _ = json.loads(
        python("-c", OPEN_EACH, *names, env=variables | {"HF_HUB_OFFLINE": "1"}).splitlines()[0]
    )
    assert found == whole
    assert "HF_HUB_OFFLINE" in gated
