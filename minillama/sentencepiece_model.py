"""Train a SentencePiece model, and convert one to a tokenizer.json that gives the same ids."""

import io
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from minillama.console import log_message
from minillama.errors import UserError, import_extra
from minillama.tokenizer import (
    ConvertedTokenizer,
    Tokenizer,
    build_normalizers,
    escape_literals,
    extend_vocabulary,
)

if TYPE_CHECKING:  # loading a model imports this module, and does not need the config schema
    from minillama.config import TokenizerConfig

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's whitespace symbol


def train(texts: Iterator[str], settings: "TokenizerConfig") -> bytes:
    """Return a serialized BPE model that is lossless, unlike SentencePiece's defaults."""
    sentencepiece, model = import_extra("sentencepiece", "sentencepiece"), io.BytesIO()
    sentences = list(texts)  # the trainer would turn a KeyboardInterrupt in `texts` into a failure
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type="bpe",
            vocab_size=settings.vocab_size,
            hard_vocab_limit=False,
            character_coverage=settings.coverage,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            # The decoder would strip the prefix space from continuations too.
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            max_sentence_length=1 << 16,
            minloglevel=2,
            **settings.special_ids.model_dump(),
        )
    except RuntimeError as error:
        raise UserError(
            f"SentencePiece training failed: {str(error).rpartition('] ')[2] or error}\n"
            "Increase tokenizer.vocab_size, or decrease tokenizer.coverage."
        ) from None
    return model.getvalue()


def convert(
    serialized: bytes,
    character_map: Mapping[str, str],
    eos_token: str | None = None,
    name: str = "the model",
    added_tokens: Mapping[int, Any] = {},  # see `extend_vocabulary`
) -> Tokenizer:
    proto = import_extra("sentencepiece.sentencepiece_model_pb2", "sentencepiece").ModelProto()
    try:
        proto.ParseFromString(serialized)
    except import_extra("google.protobuf.message", "sentencepiece").DecodeError:
        proto.Clear()
    spec, piece_types = proto.trainer_spec, proto.SentencePiece
    if not proto.pieces:
        raise UserError(f"tokenizer.path: {name} is not a SentencePiece model")
    if spec.model_type not in (spec.BPE, spec.UNIGRAM) or spec.treat_whitespace_as_suffix:
        raise UserError(
            f"tokenizer.path: {name} cannot be converted exactly. It must be a BPE or unigram "
            "model with treat_whitespace_as_suffix=false."
        )

    def get_scores(*types: int) -> dict[str, float]:
        return {piece.piece: piece.score for piece in proto.pieces if piece.type in types}

    normal_scores = get_scores(piece_types.NORMAL)
    user_symbols = list(get_scores(piece_types.USER_DEFINED))
    model: Any
    if spec.model_type == spec.BPE:
        vocab = {piece.piece: index for index, piece in enumerate(proto.pieces)}
        merges = derive_merges(normal_scores)
        if conflict := _find_tie_conflict(merges, normal_scores):
            log_message(
                f"warning: in {name}, the pieces {conflict[0]!r} and {conflict[1]!r} have the same "
                "score. Where such pieces overlap, the ids can differ from SentencePiece's."
            )
        model = models.BPE(
            vocab,
            merges,
            unk_token=proto.pieces[spec.unk_id].piece,
            fuse_unk=True,
            byte_fallback=spec.byte_fallback,
            ignore_merges=bool(user_symbols),  # matches a user-defined symbol as one token
        )
    else:
        scores = [(piece.piece, piece.score) for piece in proto.pieces]
        model = models.Unigram(scores, spec.unk_id, spec.byte_fallback)

    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(
        [*build_normalizers(character_map), *_convert_normalizers(proto.normalizer_spec)]
    )
    for symbol in user_symbols:  # SentencePiece exempts these from normalisation; we cannot
        if symbol not in backend.normalizer.normalize_str(symbol):
            raise UserError(
                f"tokenizer.path: {name} cannot be converted exactly, because its normaliser "
                f"changes its user-defined symbol {symbol!r}."
            )
    patterns = [escape_literals(user_symbols)] if user_symbols else []
    if not any(SPACE in piece.lstrip(SPACE) for piece in [*normal_scores, *user_symbols]):
        patterns.append(f"{SPACE}+[^{SPACE}]*")  # no piece spans words; encoding by word is faster
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace(SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=int(proto.normalizer_spec.add_dummy_prefix)),
        ]
    )
    backend.add_special_tokens(list(get_scores(piece_types.CONTROL, piece_types.UNKNOWN)))
    extend_vocabulary(backend, added_tokens)
    if eos_token is None and spec.eos_id >= 0:
        eos_token = proto.pieces[spec.eos_id].piece
    return ConvertedTokenizer.from_backend(backend, eos_token)


def _convert_normalizers(spec: Any) -> Iterator[Any]:
    if spec.precompiled_charsmap:
        yield normalizers.Precompiled(spec.precompiled_charsmap)
    if spec.remove_extra_whitespaces:
        yield normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), "")
    if spec.add_dummy_prefix:
        yield normalizers.Prepend(SPACE)
    yield normalizers.Replace(" ", SPACE)


def derive_ranked_merges(
    vocab: Iterable[str], scores: Mapping[str, float]
) -> list[tuple[str, str]]:
    """As `derive_merges`, for the `scores` of only the merged pieces of `vocab`."""
    return derive_merges({piece: -1e9 for piece in vocab if len(piece) == 1} | dict(scores))


def derive_merges(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """Return the one merge by which SentencePiece forms each piece, by descending score.

    SentencePiece merges the adjacent pair with the highest score, the leftmost on a tie. Listing
    every split of a piece would break ties differently, and change the ids of runs like "aaaaa".

    `tokenizers` has no ties, so a longer piece ranks first. The leftmost piece of a run then grows
    before any other pair merges, as it does in SentencePiece: Llama 2 ties all its runs of spaces.
    """
    merges = []
    for piece in sorted(scores, key=lambda piece: (-scores[piece], -len(piece))):
        parts = list(piece)
        while len(parts) > 2:
            pair_scores = [scores.get(left + right, -math.inf) for left, right in pairwise(parts)]
            if max(pair_scores) == -math.inf:
                break
            best_index = pair_scores.index(max(pair_scores))
            parts[best_index : best_index + 2] = [parts[best_index] + parts[best_index + 1]]
        if len(parts) == 2 and all(part in scores for part in parts):
            merges.append((parts[0], parts[1]))
    return merges


def _find_tie_conflict(
    merges: list[tuple[str, str]], scores: Mapping[str, float]
) -> tuple[str, str] | None:
    """Return two tied pieces that share a part, of which the one on the right merges first."""
    earlier_pieces: dict[tuple[float, str], str] = {}  # by score and left part
    for left, right in merges:
        score = scores[left + right]
        if (score, right) in earlier_pieces:
            return left + right, earlier_pieces[score, right]
        earlier_pieces[score, left] = left + right
    return None
