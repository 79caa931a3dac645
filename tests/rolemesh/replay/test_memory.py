from rolemesh.testing import Harness, ScriptedModel, assert_replays, replay, tool_call

MESH = """
name: cafe
models:
  chat: {model: scripted, base_url: "http://127.0.0.1:9/v1"}
memories:
  tastes: {description: What a customer likes.}
  debts: {description: What a customer owes.}
roles:
  waiter: {model: chat, prompt: Take the order., memory: {turns: 1, read: [tastes], write: [tastes]}}
workflows:
  order: {steps: {reply: {role: waiter}}, output: "{{ steps.reply.output }}"}
"""


def test_turns_a_summary_and_memories_replay_from_the_recording(tmp_path):
    file, export = tmp_path / "mesh.yaml", tmp_path / "run.json"
    file.write_text(MESH)
    chat = ScriptedModel(*[tool_call("remember", text="Likes tea."), "Noted."] * 3)
    with Harness(file, models={"chat": chat}) as mesh:
        for words in ("Tea.", "More tea.", "Tea again."):
            run = mesh.client.submit("order", words, thread="monday")
            run.result(30)
        export.write_bytes(run.export().encode())

    assert assert_replays(export, file).output == "Noted."

    file.write_text(MESH.replace("read: [tastes]", "read: [tastes, debts]"))
    assert "memory was used in a way that the recording lacks" in str(replay(export, file).divergences[0])
