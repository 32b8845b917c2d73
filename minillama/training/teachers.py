"""Find and check the models of train.teacher, before any work. Nothing here imports torch."""

from pathlib import Path
from typing import Any, NamedTuple

from minillama.atomic import checksum_file
from minillama.chat_template import enable_chat
from minillama.config import Config
from minillama.errors import UserError
from minillama.formats.locate import find_model
from minillama.formats.model_config import load_tokenizer, read_model_config
from minillama.formats.weight_headers import list_weight_files
from minillama.tokenizer import Tokenizer


class Teacher(NamedTuple):
    name: str
    directory: Path
    tokenizer: Tokenizer
    shape: dict[str, Any]  # the arguments of its model
    checksums: list[int]

    @property
    def context(self) -> int:
        return self.shape["max_seq_len"]


def find_teachers(config: Config) -> list[Teacher]:
    teachers = []
    for name in config.train.teacher:
        try:
            shape = read_model_config(directory := find_model(name))
        except UserError as error:
            raise UserError(f"train.teacher: {error}") from None
        checksums = list(map(checksum_file, list_weight_files(directory)))
        teachers.append(Teacher(name, directory, load_tokenizer(directory), shape, checksums))
    return teachers


def check_teachers(teachers: list[Teacher], config: Config, tokenizer: Tokenizer) -> None:
    """`tokenizer` is the student's, before the run adds any tokens."""
    tokenizer = enable_chat(tokenizer) if config.train.task == "chat" else tokenizer
    for teacher in teachers:
        if teacher.tokenizer.vocab != tokenizer.vocab or config.tokenizer.extend:
            is_chat = config.train.task == "chat" and not teacher.tokenizer.chat_template
            raise UserError(
                f"train.teacher: {teacher.name} has another tokenizer than the student, so its "
                "probabilities are of other tokens. "
                + (
                    "Fine-tune the teacher for chat first."
                    if is_chat
                    else "A student with no model.init and no [tokenizer] gets its teacher's."
                )
            )
        if config.model.max_seq_len > teacher.context:
            raise UserError(
                f"model.max_seq_len is {config.model.max_seq_len:,}, but {teacher.name} "
                f"has a context of {teacher.context:,}. Lower model.max_seq_len."
            )
