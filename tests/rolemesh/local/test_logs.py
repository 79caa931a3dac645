"""Log files are followed across rotations, and tell why a process exited."""

from rolemesh.local.folder import open_private
from rolemesh.local.logs import LogFollower, LogReader, rotate_logs


def test_following_gives_each_new_line_once_across_rotations(tmp_path):
    log = open_private(tmp_path / "writer.1.log")
    log.write(b"before\n")
    follower, seen = LogFollower(tmp_path), []
    for number in range(40):
        log.write(f"第 {number}".encode())
        rotate_logs(tmp_path, max_bytes=30)
        if number % 3 == 0:
            seen += follower.read()
        log.write(b"\n")
    log.close()
    assert seen + follower.read() == [("writer.1", f"第 {number}") for number in range(40)]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["writer.1.log", "writer.1.log.1"]
    assert all(file.stat().st_size < 40 for file in tmp_path.iterdir())


def test_the_exit_message_is_the_last_plain_lines(tmp_path):
    path = tmp_path / "writer.1.log"
    reader = LogReader(path)
    path.write_bytes(b'a warning\n{"event":"a"}\nfirst\n\nsecond \xff\n{"event":"b"}\n\n')
    assert reader.exit_message() == "first\n\nsecond \ufffd"
