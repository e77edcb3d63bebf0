from seamkit.core.terminal import annotation


def test_text_cannot_end_an_annotation_or_begin_another(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    line = annotation("error", tmp_path / "app" / "a,b.py", 3, "CODE: x", "100%\n::error ::forged")
    assert line == "::error file=app/a%2Cb.py,line=3,title=CODE%3A x::100%25%0A::error ::forged"
