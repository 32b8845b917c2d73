import unicodedata

import sacrebleu

from minillama.evaluation.translation_metrics import score_outputs


def test_scores_match_sacrebleu_and_ignore_unicode_normalisation_form():
    references = ["나는 어제 학교에 갔다.", "그는 책을 읽는다.", "LibreOffice", "비가 온다."]
    sources = ["I went to school.", "He reads.", "LibreOffice", "It rains."]
    outputs = ["나는 학교로 갔다.", "", "LibreOffice", "It rains."]
    actual = score_outputs(sources, references, outputs, "ko")
    assert actual["bleu"] == sacrebleu.corpus_bleu(outputs, [references], tokenize="char").score
    assert actual["chrf"] == sacrebleu.corpus_chrf(outputs, [references]).score
    assert (actual["empty"], actual["copied"]) == (1, 1)
    assert "tok:char" in actual["bleu_signature"]
    decomposed = [unicodedata.normalize("NFD", text) for text in references]
    assert score_outputs(sources, references, decomposed, "ko")["chrf"] == 100
    assert "tok:13a" in score_outputs(references, sources, sources, "en")["bleu_signature"]
