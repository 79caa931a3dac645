import os

from rolemesh.local import logs
from rolemesh.local.logs import LogFollower, LogReader, open_log, rotate_logs


def test_following_gives_each_new_line_once_across_rotations(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "ROTATE_BYTES", 30)
    log = open_log(tmp_path / "writer.1.log")
    os.write(log, b"before\n")
    follower, seen = LogFollower(tmp_path), []
    for number in range(40):
        os.write(log, f"第 {number}".encode())
        rotate_logs(tmp_path)
        if number % 3 == 0:
            seen += follower.read()
        os.write(log, b"\n")
    os.close(log)
    assert seen + follower.read() == [("writer.1", f"第 {number}") for number in range(40)]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["writer.1.log", "writer.1.log.1"]
    assert all(file.stat().st_size < 40 for file in tmp_path.iterdir())


def test_last_words_are_the_last_plain_lines(tmp_path):
    path = tmp_path / "writer.1.log"
    reader = LogReader(path)
    path.write_bytes(b'a warning\n{"event":"a"}\nfirst\n\nsecond \xff\n{"event":"b"}\n\n')
    assert reader.last_words() == "first\n\nsecond \ufffd"
