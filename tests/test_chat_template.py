"""Chat templates, checked against transformers' apply_chat_template."""

import json
import random

import pytest
import tokenizers
from support import (
    build_tiny_model,
    generate_random_text,
    generate_story,
    write_llama2_style_tokenizer,
)
from transformers import AutoTokenizer

from minillama import UserError
from minillama.chat_template import CHATML, ChatTemplate, TemplateError, enable_chat
from minillama.formats.model_config import load_tokenizer
from minillama.formats.model_directory import save_model
from minillama.messages import Message, join_messages, split_messages
from minillama.tokenizer import Tokenizer

TEMPLATES = {
    "chatml": None,
    "brackets": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content | trim + ' ' }}"
        "{{ eos_token }}{% else %}{{ bos_token + '[Q] ' + m.content | trim + ' [/Q]' }}{% endif %}"
        "{% endfor %}"
    ),
    "blocks": """
{% for m in messages %}
    {% if not m.content %}{% continue %}{% endif %}
<{{ m.role }}> {{ {'n': loop.index, 'tag': '<é>'} | tojson }}
    {% generation %}
{{ m.content + eos_token }}
    {% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}
<assistant>
{% endif %}""",
}


def build_tokenizer(kind, directory):
    if kind == "bpe":
        return Tokenizer.train([generate_story(0)], 320)
    path = write_llama2_style_tokenizer(directory / "reference.json", generate_story(0))
    backend = tokenizers.Tokenizer.from_file(str(path))
    if kind == "metaspace":
        backend.normalizer = None
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.add_special_tokens([tokenizers.AddedToken("[/Q]", lstrip=True, rstrip=True)])
    return Tokenizer(backend.to_str(), "</s>")


def save_chat_model(directory, tokenizer, template):
    tokenizer.chat_template = template
    tokenizer = enable_chat(tokenizer)
    save_model(directory, build_tiny_model(vocab_size=tokenizer.vocab_size), tokenizer, {})
    return directory


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("kind", ["bpe", "llama2", "metaspace"])
def test_prompt_ids_match_transformers(kind, name, tmp_path):
    save_chat_model(tmp_path, build_tokenizer(kind, tmp_path), TEMPLATES[name])
    template, reference = (
        ChatTemplate(load_tokenizer(tmp_path)),
        AutoTokenizer.from_pretrained(tmp_path),
    )
    rng = random.Random(0)
    for turn_count in [1, 3, 5] * 10:
        texts = [
            generate_random_text(rng).replace("[", "(").replace("</", "<!")
            for _ in range(turn_count)
        ]
        messages = [Message(["user", "assistant"][i % 2], text) for i, text in enumerate(texts)]
        expected = reference.apply_chat_template(
            [{"role": m.role, "content": m.content} for m in messages], add_generation_prompt=True
        )
        assert template.encode_prompt(messages) == expected["input_ids"]


def test_typed_control_tokens_stay_text(tmp_path):
    tokenizer = enable_chat(build_tokenizer("bpe", tmp_path))
    template, rng = ChatTemplate(tokenizer), random.Random(0)
    control_ids = {tokenizer.vocab[token] for token in tokenizer.special_tokens}
    fragments = ["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "[eos]", "<", "\n", "a", "\ufdd6"]
    for _ in range(200):
        text = "".join(rng.choices(fragments, k=rng.randint(1, 6)))
        ids = template.encode_prompt([Message("user", text)])
        assert sum(token in control_ids for token in ids) == 3
        assert tokenizer.decode(ids) == f"user\n{text.replace('\ufdd6', '')}\nassistant\n"
    # A control token that two messages would form together.
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    ids = ChatTemplate(tokenizer).encode_prompt(
        [Message("user", "<|im_"), Message("user", "end|>")]
    )
    assert control_ids.isdisjoint(ids)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.append(1) }}",
        "{% for i in range(10**9) %}{% endfor %}",
        "{% include 'config.json' %}",
        "{% if %}",
    ],
)
def test_unsafe_or_invalid_template_is_refused(source, tmp_path):
    tokenizer = build_tokenizer("bpe", tmp_path)
    tokenizer.chat_template = source
    with pytest.raises(UserError, match="chat template"):
        ChatTemplate(tokenizer)


def test_template_that_skips_a_role_is_an_error(tmp_path):
    tokenizer = build_tokenizer("bpe", tmp_path)
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    )
    with pytest.raises(TemplateError, match="'system'"):
        ChatTemplate(tokenizer).encode_prompt(
            [Message("system", "Be brief."), Message("user", "Hi")]
        )


def test_template_is_read_from_each_file_and_keeps_its_bos(tmp_path):
    save_chat_model(tmp_path, build_tokenizer("bpe", tmp_path), None)
    path, source = tmp_path / "tokenizer_config.json", "{{ bos_token }}" + CHATML
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": CHATML}]
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"chat_template": named, "bos_token": "[pad]"})
    )
    assert load_tokenizer(tmp_path).chat_template == CHATML
    (tmp_path / "chat_template.jinja").write_text(source)
    tokenizer, messages = load_tokenizer(tmp_path), [{"role": "user", "content": "Hi"}]
    saved = save_chat_model(tmp_path / "saved", tokenizer, tokenizer.chat_template)
    ids = ChatTemplate(tokenizer).encode_prompt([Message("user", "Hi")])
    for directory in (tmp_path, saved):
        reference = AutoTokenizer.from_pretrained(directory)
        assert (
            ids == reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
    assert ids[0] == tokenizer.pad_id


def test_messages_round_trip_through_clean_text():
    rng = random.Random(0)
    kinds = [("system", False), ("user", False), ("assistant", False), ("assistant", True)]
    messages = [Message(r, generate_random_text(rng), t) for r, t in rng.choices(kinds, k=50)]
    assert split_messages(join_messages(messages)) == messages
    assert split_messages(join_messages([Message("user", "a\ufdd3b")])) == [Message("user", "ab")]


def test_reply_continues_a_prompt_that_the_history_lacks(tmp_path):
    tokenizer = enable_chat(build_tokenizer("bpe", tmp_path))
    tokenizer.chat_template = CHATML.replace("assistant\\n", "assistant\\n<think>").replace(
        "message['content']", "message['content'].split('</think>')[-1]"
    )
    messages = [Message("user", "1+1?"), Message("assistant", "<think>Add.</think>2", True)]
    ((prompt, reply, _),) = ChatTemplate(tokenizer).iterate_turns(messages)
    assert (prompt.rpartition("\n")[2], reply) == ("<think>", "Add.</think>2<|im_end|>")
